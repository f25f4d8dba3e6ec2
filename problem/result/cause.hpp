// Why an output is wrong, as plain data. docs/reference/causes.md says how each part is found.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz {

/// One way in which a reading departs from the call.
struct Departure {
  /// A number that was fitted. No value outside [low, high] fits; an infinite end is open.
  struct Fit {
    double value = 0;
    double low = 0;
    double high = 0;
  };

  std::string name;  ///< For programs, such as "window_left".
  std::optional<Fit> fit;
};

/// Another reading of the call.
struct Cause {
  std::vector<Departure> departures;
  std::string text;
};

/// The largest error over bound in each cell of a picture, line by line.
struct ErrorMap {
  static constexpr float kNotJudged = -1;

  std::vector<std::string> lines;  ///< The name of each, such as "head 3".
  std::vector<std::string> cells;  ///< The name of each place along a line, such as "rows 8 to 15".
  std::string across;              ///< What a whole line spans, such as "rows 0 to 127".
  std::vector<float> ratios;       ///< Above 1 is wrong. Infinite for NaN, or where only zero is right.

  float at(std::size_t line, std::size_t cell) const { return ratios[line * cells.size() + cell]; }
};

/// How a kernel's weights were learnt: read back with probe values, solved from its output, or worked out
/// from the first cause.
enum class WeightSource { probed, solved, cause };
constexpr auto names(WeightSource) { return std::array{"probed", "solved", "cause"}; }

/// One row's weights on a run of keys.
struct Weights {
  std::string row;  ///< Such as "row 3, head 0".
  WeightSource source = WeightSource::cause;
  std::int64_t first_key = 0;
  std::vector<float> expected;
  std::vector<float> actual;  ///< Empty if they could not be learnt.
};

struct Explanation {
  /// Readings under which every element is within its bound, simplest first.
  std::vector<Cause> causes;
  /// Only without causes: looser arithmetic that would excuse the errors, as it would some real faults.
  std::vector<Cause> consistent_with;
  /// Only without either: the reading that comes closest, if any comes much closer than the call itself.
  std::optional<Cause> nearest;

  std::vector<std::string> where;  ///< Sentences on where the errors lie.
  std::vector<std::string> keys;   ///< Such as "row 64 also sees keys 65 to 127".
  ErrorMap by_head;                ///< A line per head, with the rows along it.
  ErrorMap by_column;              ///< A line per row and head around the first error, with the columns.
  std::optional<Weights> weights;
};

}  // namespace attnfuzz
