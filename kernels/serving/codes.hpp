// Converts between numbers and the codes and scales of a scaled cache.
#pragma once

#include "../src/common.hpp"
#include "attnfuzz/kernels/serving.hpp"

#include <cstring>

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

using std::uint8_t;
using Code = Scaling::Code;
using Scale = Scaling::Scale;

SIMT_HOST_DEVICE constexpr bool is_nibble(Code code) { return code == Code::e2m1 || code == Code::uint4; }

SIMT_HOST_DEVICE constexpr int bytes_of(Scale scale) {
  if (scale == Scale::fp32) return 4;
  return scale == Scale::fp16 ? 2 : 1;
}

/// A scale inside a row need not be aligned, so these move one byte at a time.
SIMT_DEVICE uint32_t load_bytes(const uint8_t* source, int count) {
  uint32_t bits = 0;
  for (int i = count - 1; i >= 0; --i) bits = bits << 8U | source[i];
  return bits;
}

SIMT_DEVICE void store_bytes(uint8_t* target, int count, uint32_t bits) {
  for (int i = 0; i < count; ++i, bits >>= 8U) target[i] = static_cast<uint8_t>(bits);
}

SIMT_DEVICE float decode(Code code, uint32_t bits) {
  if (code == Code::int8) return static_cast<std::int8_t>(bits);
  if (code == Code::e4m3) return simt::to_float(simt::Fp8::e4m3, static_cast<uint8_t>(bits));
  if (code == Code::uint4) return static_cast<float>(bits & 15U) - 8;
  // Moving the fields to their places in fp16 gives 2^-14 times the value, for the subnormal too.
  return simt::to_float(simt::Half{static_cast<std::uint16_t>((bits & 8U) << 12U | (bits & 7U) << 9U)}) *
         0x1p14F;
}

SIMT_DEVICE float decode(Scale scale, uint32_t bits) {
  if (scale == Scale::fp16) return simt::to_float(simt::Half{static_cast<std::uint16_t>(bits)});
  if (scale == Scale::e4m3) return decode(Code::e4m3, bits);
  if (scale == Scale::e8m0) bits = bits == 0 ? 1U << 22U : bits << 23U | (bits == 0xff ? 1U : 0U);
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

SIMT_DEVICE float largest_of(Code code) {
  if (is_nibble(code)) return code == Code::e2m1 ? 6 : 7;
  return code == Code::int8 ? 127 : 448;
}

/// Rounds a magnitude to a format with `fraction_bits`, whose normal numbers start at 2^least_exponent.
SIMT_DEVICE uint32_t encode_magnitude(float magnitude, int fraction_bits, int least_exponent) {
  const int exponent = ilogbf(fmaxf(magnitude, ldexpf(1, least_exponent)));
  const auto steps = static_cast<int>(rintf(ldexpf(magnitude, fraction_bits - exponent)));
  return ((exponent - least_exponent) << fraction_bits) + steps;
}

/// Rounds to the nearest code, and saturates.
SIMT_DEVICE uint32_t encode(Code code, float value) {
  value = clamped(value, -largest_of(code), largest_of(code));
  if (code == Code::int8) return static_cast<uint8_t>(static_cast<int>(rintf(value)));
  if (code == Code::uint4) return static_cast<int>(rintf(value)) + 8;
  if (code == Code::e2m1) return encode_magnitude(fabsf(value), 1, 0) | (value < 0 ? 8U : 0U);
  return encode_magnitude(fabsf(value), 3, -6) | (value < 0 ? 0x80U : 0U);
}

/// Returns the bits of a scale for a block whose largest magnitude is `largest`.
SIMT_DEVICE uint32_t scale_for(const Scaling& scaling, float largest) {
  float scale = fmaxf(largest / largest_of(scaling.code), 0x1p-24F);
  const int above = ilogbf(scale) + (scale > ldexpf(1, ilogbf(scale)) ? 1 : 0);
  if (scaling.scale == Scale::e8m0) return above + 127;
  if (scaling.powers_of_two) scale = ldexpf(1, above);
  if (scaling.scale == Scale::fp16) return simt::from_float<simt::Half>(scale).bits;
  if (scaling.scale == Scale::e4m3) return greater(encode(Code::e4m3, scale), 1U);
  uint32_t bits = 0;
  memcpy(&bits, &scale, sizeof bits);
  return bits;
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
