// Floating-point formats, and exact conversions to and from them in integer arithmetic.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "support/anywhere.hpp"
#include "support/enums.hpp"

namespace attnfuzz {

/// The last two are the 8-bit formats of the Open Compute Project. e4m3 has no infinity.
enum class Dtype { fp16, bf16, fp32, e4m3, e5m2 };
constexpr auto names(Dtype) { return std::array{"fp16", "bf16", "fp32", "e4m3", "e5m2"}; }

/// The types of outputs and masks.
inline constexpr EnumSet<Dtype> kWideDtypes{Dtype::fp16, Dtype::bf16, Dtype::fp32};
inline constexpr EnumSet<Dtype> kFp8Dtypes{Dtype::e4m3, Dtype::e5m2};

constexpr bool is_fp8(Dtype dtype) { return dtype > Dtype::fp32; }
constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : is_fp8(dtype) ? 1 : 2; }

constexpr double by_dtype(Dtype dtype, double fp16, double bf16, double fp32, double e4m3, double e5m2) {
  if (is_fp8(dtype)) return dtype == Dtype::e4m3 ? e4m3 : e5m2;
  return dtype == Dtype::fp16 ? fp16 : dtype == Dtype::bf16 ? bf16 : fp32;
}

/// The largest relative error of rounding a normal number to nearest.
constexpr double unit_roundoff(Dtype dtype) {
  return by_dtype(dtype, 0x1p-11, 0x1p-8, 0x1p-24, 0x1p-4, 0x1p-3);
}

/// The smallest positive value, which is the step between subnormal numbers.
constexpr double smallest_step(Dtype dtype) {
  return by_dtype(dtype, 0x1p-24, 0x1p-133, 0x1p-149, 0x1p-9, 0x1p-16);
}

constexpr double largest_finite(Dtype dtype) {
  return by_dtype(dtype, 0x1.ffcp15, 0x1.fep127, 0x1.fffffep127, 448, 57344);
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

/// e5m2 is the upper half of fp16. So is e4m3, once moved a bit down and scaled, but for its NaN.
constexpr float fp8_to_float(Dtype dtype, std::uint8_t bits) {
  if (dtype == Dtype::e5m2) return fp16_to_float(bits << 8U);
  const unsigned magnitude = bits & 0x7fU;
  return 0x1p8F * fp16_to_float((bits & 0x80U) << 8U | (magnitude == 0x7fU ? 0x7e00U : magnitude << 7U));
}

/// `value` / 2^shift, rounded to nearest with ties to even.
constexpr std::uint32_t shift_to_nearest(std::uint32_t value, std::uint32_t shift) {
  const std::uint32_t odd = (value >> shift) & 1U;
  return (value + (1U << (shift - 1)) - 1 + odd) >> shift;
}

// These three round to nearest, ties to even.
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

/// What is too large becomes infinity, or in e4m3 NaN.
constexpr std::uint8_t float_to_fp8(Dtype dtype, float value) {
  const bool e4m3 = dtype == Dtype::e4m3;
  const std::uint32_t dropped = e4m3 ? 20 : 21;
  const std::uint32_t least_exponent = e4m3 ? 127 - 6 : 127 - 14;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t exponent = magnitude >> 23U;
  const std::uint32_t normal =
      std::min(shift_to_nearest(magnitude - ((least_exponent - 1) << 23U), dropped), e4m3 ? 0x7fU : 0x7cU);
  const std::uint32_t subnormal =
      shift_to_nearest((magnitude & 0x7fffffU) | 0x800000U,
                       dropped + least_exponent - std::clamp(exponent, least_exponent - 6, least_exponent));
  return ((bits >> 24U) & 0x80U) | (magnitude > 0x7f800000U      ? 0x7fU
                                    : exponent >= least_exponent ? normal
                                                                 : subnormal);
}

/// Reads one element, which need not be aligned.
ATTNFUZZ_ANYWHERE float load(Dtype dtype, const std::byte* source) {
  if (dtype == Dtype::fp32) {
    float value = 0;
    std::memcpy(&value, source, sizeof value);
    return value;
  }
  if (is_fp8(dtype)) return fp8_to_float(dtype, static_cast<std::uint8_t>(*source));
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
  if (is_fp8(dtype)) {
    *target = std::byte{float_to_fp8(dtype, value)};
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
