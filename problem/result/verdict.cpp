#include "problem/result/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace attnfuzz {

std::string describe(const Mismatch& mismatch, const char* row, bool unwritten) {
  std::string place = fmt::format("head {}", mismatch.head);
  if (mismatch.output != Output::dsinks)
    place = fmt::format("{} {}, {}", is_of_keys(mismatch.output) ? "key" : row, mismatch.row, place);
  if (const auto& excess = mismatch.excess) {
    // The typical error is an average over all outputs, so it can exceed the limit for this row's exact
    // values.
    const std::string about =
        excess->typical < excess->limit ? fmt::format("about {:.2g} and ", excess->typical) : "";
    return fmt::format("{}: the row's RMS error is {:.3g}, where correct rounding gives {}at most {:.3g}",
                       place, excess->error, about, excess->limit);
  }
  if (!EnumSet{Output::lse, Output::max_logits, Output::dsinks}.has(mismatch.output))
    place += fmt::format(", {} {}", mismatch.output == Output::dmask ? "key" : "column", mismatch.column);
  // Enough digits that the two values differ in print.
  const double relative = std::abs(mismatch.got - mismatch.exact) / std::abs(mismatch.exact);
  const int digits =
      relative > 0 && relative < 1 ? std::clamp(3 - static_cast<int>(std::log10(relative)), 4, 10) : 4;
  const std::string got = unwritten ? "never written" : fmt::format("got {:.{}g}", mismatch.got, digits);
  return fmt::format("{}: {}, exact {:.{}g} +/- {:.2g}", place, got, mismatch.exact, digits, mismatch.bound);
}

}  // namespace attnfuzz
