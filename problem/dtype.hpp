// Floating-point formats, and exact conversions to and from them in integer arithmetic.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "problem/anywhere.hpp"
#include "problem/enums.hpp"

namespace attnfuzz {

enum class Dtype { fp16, bf16, fp32 };
constexpr auto names(Dtype) { return std::array{"fp16", "bf16", "fp32"}; }

constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

constexpr double by_dtype(Dtype dtype, double fp16, double bf16, double fp32) {
  return dtype == Dtype::fp16 ? fp16 : dtype == Dtype::bf16 ? bf16 : fp32;
}

/// The largest relative error of rounding a normal number to nearest.
constexpr double unit_roundoff(Dtype dtype) { return by_dtype(dtype, 0x1p-11, 0x1p-8, 0x1p-24); }

/// The smallest positive value, which is the step between subnormal numbers.
constexpr double smallest_step(Dtype dtype) { return by_dtype(dtype, 0x1p-24, 0x1p-133, 0x1p-149); }

constexpr double largest_finite(Dtype dtype) {
  return by_dtype(dtype, 0x1.ffcp15, 0x1.fep127, 0x1.fffffep127);
}

constexpr float fp16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = bits & 0x7fffU;
  // Selections, not branches, so that loops over it vectorise.
  const std::uint32_t normal = (magnitude << 13U) + (magnitude >= 0x7c00U ? 224U << 23U : 112U << 23U);
  const float subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
  return std::bit_cast<float>(sign |
                              (magnitude >= 0x0400U ? normal : std::bit_cast<std::uint32_t>(subnormal)));
}

constexpr float bf16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

/// `value` / 2^shift, rounded to nearest with ties to even.
constexpr std::uint32_t shift_to_nearest(std::uint32_t value, std::uint32_t shift) {
  const std::uint32_t odd = (value >> shift) & 1U;
  return (value + (1U << (shift - 1)) - 1 + odd) >> shift;
}

// These two round to nearest, ties to even.
constexpr std::uint16_t float_to_fp16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16U) & 0x8000U;
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t exponent = magnitude >> 23U;
  const std::uint32_t normal = std::min(shift_to_nearest(magnitude - (112U << 23U), 13), 0x7c00U);
  const std::uint32_t subnormal =
      shift_to_nearest((magnitude & 0x7fffffU) | 0x800000U, 126 - std::clamp(exponent, 127U - 26, 127U - 15));
  return sign | (magnitude > 0x7f800000U ? 0x7e00U : exponent >= 127 - 14 ? normal : subnormal);
}

constexpr std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return (bits >> 16U) | 0x40U;
  return shift_to_nearest(bits, 16);
}

/// Reads one element, which need not be aligned.
ATTNFUZZ_ANYWHERE float load(Dtype dtype, const std::byte* source) {
  if (dtype == Dtype::fp32) {
    float value = 0;
    std::memcpy(&value, source, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, source, sizeof bits);
  return dtype == Dtype::fp16 ? fp16_to_float(bits) : bf16_to_float(bits);
}

/// Rounds `value` to `dtype` and writes it.
ATTNFUZZ_ANYWHERE void store(Dtype dtype, float value, std::byte* target) {
  if (dtype == Dtype::fp32) {
    std::memcpy(target, &value, sizeof value);
    return;
  }
  const std::uint16_t bits = dtype == Dtype::fp16 ? float_to_fp16(value) : float_to_bf16(value);
  std::memcpy(target, &bits, sizeof bits);
}

constexpr float saturated(Dtype dtype, float value) {
  const auto largest = static_cast<float>(largest_finite(dtype));
  return value < -largest ? -largest : value > largest ? largest : value;
}

/// Writes `values` end to end. One that is too large for `dtype` becomes its largest, not infinity.
void store_saturating(Dtype dtype, std::span<const float> values, std::byte* target);

/// The nearest value that `dtype` holds.
float round_to(Dtype dtype, float value);

}  // namespace attnfuzz
