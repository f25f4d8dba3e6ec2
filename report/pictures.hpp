// Figures for the page, as inline SVG. Their colours are classes of the page's style sheet.
#pragma once

#include <string>

#include "problem/result/cause.hpp"

namespace attnfuzz::report {

std::string weights_figure(const Weights& weights);
std::string map_figure(const ErrorMap& map, const std::string& title);

/// What the colours of the maps mean.
std::string map_legend();

}  // namespace attnfuzz::report
