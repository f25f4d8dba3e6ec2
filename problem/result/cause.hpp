// Why an output is wrong, as plain data. docs/reference/causes.md says how each part is found.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz {

/// One way in which a hypothesis differs from the call as stated.
struct Departure {
  /// A fitted parameter. No value outside [low, high] fits the output. An infinite end means no limit.
  struct Fit {
    double value = 0;
    double low = 0;
    double high = 0;
  };

  std::string name;  ///< A stable name for programs, such as "window_left".
  std::optional<Fit> fit;
};

/// A hypothesis about what the kernel computed instead.
struct Cause {
  std::vector<Departure> departures;
  std::string text;
};

/// A grid of cells. Each holds the largest ratio of error to bound among its elements.
struct ErrorMap {
  static constexpr float kNotJudged = -1;

  std::vector<std::string> lines;  ///< The name of each, such as "head 3".
  std::vector<std::string> cells;  ///< The name of each place along a line, such as "rows 8 to 15".
  std::string across;              ///< What a whole line spans, such as "rows 0 to 127".
  std::vector<float> ratios;       ///< Above 1 is wrong. It is infinite for a NaN or a bound of zero.

  float at(std::size_t line, std::size_t cell) const { return ratios[line * cells.size() + cell]; }
};

/// How a kernel's weights were found: read back with probe values, solved from its output, or computed from
/// the first cause.
enum class WeightSource { probed, solved, cause };
constexpr auto names(WeightSource) { return std::array{"probed", "solved", "cause"}; }

/// One row's weights on a run of keys.
struct Weights {
  std::string row;  ///< Such as "row 3, head 0".
  WeightSource source = WeightSource::cause;
  std::int64_t first_key = 0;
  std::vector<float> expected;
  std::vector<float> actual;  ///< Empty if they could not be found.
};

struct Explanation {
  /// The hypotheses under which every element is within its bound, simplest first.
  std::vector<Cause> causes;
  /// If there is no cause: coarser arithmetic whose model reproduces the errors.
  std::vector<Cause> consistent_with;
  /// If both lists are empty: the hypothesis that fits best, if it fits much better than the call itself.
  std::optional<Cause> nearest;
  /// Whether `nearest` matches the whole failing call, and only the further calls contradict it.
  bool is_refuted = false;

  std::vector<std::string> where;  ///< Sentences on where the errors lie.
  std::vector<std::string> keys;   ///< Such as "row 64 also sees keys 65 to 127".
  ErrorMap by_head;                ///< A line per head, with the rows along it.
  ErrorMap by_column;              ///< A line per row and head around the first error, with the columns.
  std::optional<Weights> weights;

  /// Puts more specific causes, if there are any, in place of every hypothesis so far.
  void prefer(std::vector<Cause> specific) {
    if (specific.empty()) return;
    causes = std::move(specific);
    consistent_with.clear();
    nearest.reset();
    is_refuted = false;
  }
};

}  // namespace attnfuzz
