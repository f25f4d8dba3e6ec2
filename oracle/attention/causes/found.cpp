#include "oracle/attention/causes/found.hpp"

#include <fmt/format.h>

namespace attnfuzz::oracle {
namespace {

std::string range_text(const Departure::Fit& fit, bool whole) {
  if (!whole) return fmt::format(" (any value from {:.5g} to {:.5g} fits)", fit.low, fit.high);
  if (fit.low == fit.high) return "";
  if (std::isinf(fit.low))
    return std::isinf(fit.high) ? "" : fmt::format(" (any value up to {} fits)", fit.high);
  return fmt::format(" (any value from {} {} fits)", fit.low,
                     std::isinf(fit.high) ? "up" : fmt::format("to {}", fit.high));
}

}  // namespace

Cause cause_of(const Found& found) {
  Cause cause;
  for (std::size_t i = 0; i < found.hypothesis.size(); ++i) {
    const auto& [fault, value] = found.hypothesis[i];
    if (i > 0) cause.text += ", and ";
    Departure& departure = cause.departures.emplace_back(Departure{fault->name});
    if (fault->number == Number::none) {
      cause.text += fault->text;
      continue;
    }
    // The report measures a window from the row's position in the shifted mask.
    const double origin =
        fault->origin + (fault->number == Number::window ? mask_shift_of(found.hypothesis) : 0);
    const auto [low, high] = found.ranges.empty() ? std::pair(value, value) : found.ranges[i];
    const auto known_as = [&, unit = fault->unit](double number) { return origin + unit * number; };
    departure.fit = {known_as(value), std::min(known_as(low), known_as(high)),
                     std::max(known_as(low), known_as(high))};
    cause.text += fault->describe(departure.fit->value);
    if (!found.ranges.empty()) cause.text += range_text(*departure.fit, fault->is_whole());
  }
  if (found.fits_only_in_size)
    cause.text += ". Only the size of the errors supports this, so a real fault could look the same.";
  return cause;
}

}  // namespace attnfuzz::oracle
