// FP8 by its definition, sharing nothing with the kernels' conversions.
#pragma once

#include <array>
#include <cmath>

#include "attnfuzz/kernels/attention.hpp"

namespace attnfuzz::kernels::testing {

inline float fp8_value(kernels::Dtype dtype, int code) {
  const bool e4m3 = dtype == kernels::Dtype::e4m3;
  const int steps = e4m3 ? 8 : 4;
  const int exponent = code % 128 / steps;
  const int fraction = code % steps;
  const float sign = code < 128 ? 1 : -1;
  if (e4m3 && exponent == 15 && fraction == 7) return NAN;
  if (!e4m3 && exponent == 31) return fraction == 0 ? sign * INFINITY : NAN;
  const auto units = static_cast<float>(exponent == 0 ? 2 * fraction : steps + fraction);
  return sign * std::ldexp(units / static_cast<float>(steps), exponent - (e4m3 ? 7 : 15));
}

/// Rounds towards zero.
inline int fp8_code(kernels::Dtype dtype, float value) {
  if (std::isnan(value)) return 0xff;
  static const auto magnitudes = [] {
    std::array<float, 256> all{};
    for (int i = 0; i < 256; ++i)
      all[i] = fp8_value(i < 128 ? kernels::Dtype::e4m3 : kernels::Dtype::e5m2, i % 128);
    return all;
  }();
  const float* own = &magnitudes[dtype == kernels::Dtype::e4m3 ? 0 : 128];
  const float magnitude = std::fabs(value);
  int code = 0;
  for (int bit = 64; bit > 0; bit /= 2) {
    if (own[code + bit] <= magnitude) code += bit;
  }
  return value < 0 ? 128 + code : code;
}

}  // namespace attnfuzz::kernels::testing
