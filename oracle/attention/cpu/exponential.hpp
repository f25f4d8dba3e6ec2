#pragma once

#include <array>
#include <bit>
#include <numbers>

#include "oracle/attention/cpu/weighed_row.hpp"

namespace attnfuzz::oracle {

/// Returns e^x for x <= 0, or 0 below kLowestExponent. It computes 2^n · e^r with |r| <= ln(2) / 2, and takes
/// e^r from a Taylor series. It has no branch, so it vectorises.
[[gnu::always_inline]] ATTNFUZZ_ANYWHERE double exponential(double x) {
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  constexpr double kLn2High = 0x1.62e42feep-1;  // Its product with n is exact.
  constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
  constexpr double kRounder = 0x1.8p52;
  constexpr auto kSeries = [] {
    std::array<double, 14> terms{1};
    double factorial = 1;
    for (std::size_t i = 1; i < terms.size(); ++i) terms[i] = 1 / (factorial *= static_cast<double>(i));
    return terms;
  }();
  const bool is_zero = x < kLowestExponent;
  const double exponent = is_zero ? 0 : x;
  const double rounded = exponent * std::numbers::log2e + kRounder;
  const double n = rounded - kRounder;
  const double r = exponent - n * kLn2High - n * kLn2Low;
  double sum = kSeries.back();
  ATTNFUZZ_UNROLL
  for (int term = kSeries.size() - 2; term >= 0; --term) sum = sum * r + kSeries[term];
  const auto two_to_n = std::bit_cast<double>((std::bit_cast<std::uint64_t>(rounded) + 1023) << 52U);
  return is_zero ? 0 : sum * two_to_n;
}

}  // namespace attnfuzz::oracle
