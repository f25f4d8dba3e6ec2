// Renders an Explanation as text, with its error map drawn in characters.
#pragma once

#include <string>
#include <vector>

#include "problem/result/result.hpp"

namespace attnfuzz::report {

struct Line {
  std::string label;
  std::string text;  ///< This may hold a subject's own message, so it needs escaping.
};

/// Returns lines for the causes, the wrongly seen keys, the errors' location and the features needed.
std::vector<Line> explanation_lines(const Finding& finding);

std::string first_cause(const Finding& finding);

/// The ranges of error divided by bound that a map distinguishes.
enum class Shade { not_judged, well_within, within, outside, far_outside };
Shade shade_of(float ratio);

/// Draws one line of a map in at most `width` characters. Each character shows the worst cell that it covers.
std::string map_line(const ErrorMap& map, std::size_t line, std::size_t width);

/// Draws a map of a few lines for a terminal. The result is empty if there is no map.
std::string small_map(const Explanation& explanation);

}  // namespace attnfuzz::report
