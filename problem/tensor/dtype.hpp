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

/// e4m3 and e5m2 are the 8-bit formats of the Open Compute Project.
enum class Dtype { fp16, bf16, fp32, e4m3, e5m2 };

struct Format {
  const char* name = nullptr;
  const char* library_name = nullptr;  ///< What PyTorch and ml_dtypes call it.
  std::uint8_t dlpack_code = 0;
  int bits = 0;
  double roundoff = 0;  ///< The largest relative error of rounding a normal number to nearest.
  double smallest = 0;  ///< The smallest positive value, which is also the step between subnormal numbers.
  double smallest_normal = 0;
  double largest = 0;
  /// A NaN with a payload that no arithmetic produces, repeated to fill the word. Outputs start as this
  /// value. It is 0 for a format that outputs and masks cannot have.
  std::uint32_t unwritten = 0;
};

/// The table of number formats. It is a switch so that device code can read it, and so that a format without
/// a row is a compile error. A format that load() or store() does not convert is one too.
constexpr Format format_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::fp16: return {"fp16", "float16", 2, 16, 0x1p-11, 0x1p-24, 0x1p-14, 0x1.ffcp15, 0x7dad7dadU};
    case Dtype::bf16: return {"bf16", "bfloat16", 4, 16, 0x1p-8, 0x1p-133, 0x1p-126, 0x1.fep127, 0x7fad7fadU};
    case Dtype::fp32:
      return {"fp32", "float32", 2, 32, 0x1p-24, 0x1p-149, 0x1p-126, 0x1.fffffep127, 0x7fadadadU};
    case Dtype::e4m3: return {"e4m3", "float8_e4m3fn", 10, 8, 0x1p-4, 0x1p-9, 0x1p-6, 448};
    case Dtype::e5m2: return {"e5m2", "float8_e5m2", 12, 8, 0x1p-3, 0x1p-16, 0x1p-14, 57344};
  }
  return {};
}

constexpr auto names(Dtype) {
  constexpr std::size_t kCount = [] {
    std::size_t count = 0;
    while (format_of(static_cast<Dtype>(count)).bits > 0) ++count;
    return count;
  }();
  std::array<const char*, kCount> all{};
  for (std::size_t i = 0; i < kCount; ++i) all[i] = format_of(static_cast<Dtype>(i)).name;
  return all;
}

constexpr bool is_fp8(Dtype dtype) { return format_of(dtype).bits == 8; }
constexpr int bytes_of(Dtype dtype) { return format_of(dtype).bits / 8; }
constexpr double unit_roundoff(Dtype dtype) { return format_of(dtype).roundoff; }
constexpr double smallest_step(Dtype dtype) { return format_of(dtype).smallest; }
constexpr double smallest_normal(Dtype dtype) { return format_of(dtype).smallest_normal; }
constexpr double largest_finite(Dtype dtype) { return format_of(dtype).largest; }

/// The types that outputs and masks can have.
inline constexpr auto kWideDtypes =
    EnumSet<Dtype>::where([](Dtype d) { return format_of(d).unwritten != 0; });
inline constexpr auto kFp8Dtypes = EnumSet<Dtype>::where(is_fp8);

constexpr float fp16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = bits & 0x7fffU;
  // This uses selects instead of branches, so that loops over it vectorise.
  const std::uint32_t normal = (magnitude << 13U) + (magnitude >= 0x7c00U ? 224U << 23U : 112U << 23U);
  const float subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
  return std::bit_cast<float>(sign |
                              (magnitude >= 0x0400U ? normal : std::bit_cast<std::uint32_t>(subnormal)));
}

constexpr float bf16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

/// e5m2 is the upper byte of an fp16. e4m3 is too, after a shift by one bit and a scale, except for its NaN.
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

/// A value that is too large becomes infinity in e5m2, and NaN in e4m3.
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

template <class T>
ATTNFUZZ_ANYWHERE T load_unaligned(const std::byte* source) {
  T value{};
  std::memcpy(&value, source, sizeof value);
  return value;
}

/// Reads one element, which need not be aligned.
ATTNFUZZ_ANYWHERE float load(Dtype dtype, const std::byte* source) {
  switch (dtype) {
    case Dtype::fp16: return fp16_to_float(load_unaligned<std::uint16_t>(source));
    case Dtype::bf16: return bf16_to_float(load_unaligned<std::uint16_t>(source));
    case Dtype::e4m3:
    case Dtype::e5m2: return fp8_to_float(dtype, static_cast<std::uint8_t>(*source));
    case Dtype::fp32: break;
  }
  return load_unaligned<float>(source);
}

/// Rounds `value` to `dtype` and writes it.
ATTNFUZZ_ANYWHERE void store(Dtype dtype, float value, std::byte* target) {
  const auto write = [target](auto bits) { std::memcpy(target, &bits, sizeof bits); };
  switch (dtype) {
    case Dtype::fp16: return write(float_to_fp16(value));
    case Dtype::bf16: return write(float_to_bf16(value));
    case Dtype::fp32: return write(value);
    case Dtype::e4m3:
    case Dtype::e5m2: return write(float_to_fp8(dtype, value));
  }
}

constexpr float saturated(Dtype dtype, float value) {
  const auto largest = static_cast<float>(largest_finite(dtype));
  return value < -largest ? -largest : value > largest ? largest : value;
}

/// Writes `values` contiguously. A value that is too large for `dtype` is clamped to its finite range.
void store_saturating(Dtype dtype, std::span<const float> values, std::byte* target);

/// The nearest value that `dtype` holds.
float round_to(Dtype dtype, float value);

}  // namespace attnfuzz
