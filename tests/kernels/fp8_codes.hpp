// FP8 by its definition, sharing nothing with the kernels' conversions.
#pragma once

#include <cmath>

#include "attnfuzz/kernels/attention.hpp"

namespace attnfuzz::kernels::testing {

inline float fp8_value(Dtype dtype, int code) {
  const bool e4m3 = dtype == Dtype::e4m3;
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
inline int fp8_code(Dtype dtype, float value) {
  if (std::isnan(value)) return 0xff;
  int code = 0;
  for (int bit = 64; bit > 0; bit /= 2) {
    if (fp8_value(dtype, code + bit) <= std::fabs(value)) code += bit;
  }
  return value < 0 ? 128 + code : code;
}

}  // namespace attnfuzz::kernels::testing
