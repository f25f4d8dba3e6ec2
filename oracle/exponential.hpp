#pragma once

#include <array>
#include <bit>
#include <numbers>

#include "oracle/weighed_row.hpp"

namespace attnfuzz::oracle {

/// e^x for an x of at most 0, and 0 below kLowestExponent. It is 2^n · e^r with |r| at most ln(2) / 2, and
/// Taylor's series for e^r. It has no branch, so it vectorises, and it takes each step for all x before the
/// next.
template <std::size_t kCount>
[[gnu::always_inline]] ATTNFUZZ_ANYWHERE std::array<double, kCount> exponentials(
    const std::array<double, kCount>& x) {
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
  std::array<double, kCount> rounded;
  std::array<double, kCount> r;
  std::array<double, kCount> sums;
  ATTNFUZZ_UNROLL
  for (std::size_t i = 0; i < kCount; ++i) {
    rounded[i] = x[i] * std::numbers::log2e + kRounder;
    const double n = rounded[i] - kRounder;
    r[i] = x[i] - n * kLn2High - n * kLn2Low;
    sums[i] = kSeries.back();
  }
  ATTNFUZZ_UNROLL
  for (int term = kSeries.size() - 2; term >= 0; --term) {
    ATTNFUZZ_UNROLL
    for (std::size_t i = 0; i < kCount; ++i) sums[i] = sums[i] * r[i] + kSeries[term];
  }
  ATTNFUZZ_UNROLL
  for (std::size_t i = 0; i < kCount; ++i) {
    const auto two_to_n = std::bit_cast<double>((std::bit_cast<std::uint64_t>(rounded[i]) + 1023) << 52U);
    sums[i] = x[i] < kLowestExponent ? 0 : sums[i] * two_to_n;
  }
  return sums;
}

/// An x that is too low does not reach the series, where a processor may be slow on what it leads to.
[[gnu::always_inline]] ATTNFUZZ_ANYWHERE double exponential(double x) {
  return exponentials<1>({x < kLowestExponent ? kLowestExponent - 1 : x})[0];
}

}  // namespace attnfuzz::oracle
