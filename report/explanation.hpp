// An explanation in words, and its map in characters.
#pragma once

#include <string>
#include <vector>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

struct Line {
  std::string label;
  std::string text;  ///< May hold a subject's own words.
};

/// The causes, the difference in keys, where the errors lie and what the failure needs.
std::vector<Line> explanation_lines(const Finding& finding);

/// The first cause, or nothing.
std::string first_cause(const Finding& finding);

/// The classes of error over bound that maps tell apart.
enum class Shade { not_judged, well_within, within, outside, far_outside };
Shade shade_of(float ratio);

/// One line of a map, in no more than `width` characters. Each shows the worst of its cells.
std::string map_line(const ErrorMap& map, std::size_t line, std::size_t width);

/// A few lines for a terminal, or nothing.
std::string small_map(const Explanation& explanation);

}  // namespace attnfuzz::report
