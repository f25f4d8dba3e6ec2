#include "problem/dtype.hpp"

#include <algorithm>

namespace attnfuzz {
namespace {

/// `value` / 2^shift, rounded to nearest with ties to even.
std::uint32_t shift_to_nearest(std::uint32_t value, std::uint32_t shift) {
  const std::uint32_t odd = (value >> shift) & 1U;
  return (value + (1U << (shift - 1)) - 1 + odd) >> shift;
}

}  // namespace

std::uint16_t float_to_fp16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16U) & 0x8000U;
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t exponent = magnitude >> 23U;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U;
  if (exponent > 127 + 15) return sign | 0x7c00U;
  if (exponent >= 127 - 14) return sign | shift_to_nearest(magnitude - (112U << 23U), 13);
  if (exponent < 127 - 25) return sign;
  return sign | shift_to_nearest((magnitude & 0x7fffffU) | 0x800000U, 126 - exponent);
}

std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return (bits >> 16U) | 0x40U;
  return shift_to_nearest(bits, 16);
}

void store(Dtype dtype, float value, std::byte* target) {
  if (dtype == Dtype::fp32) {
    std::memcpy(target, &value, sizeof value);
    return;
  }
  const std::uint16_t bits = dtype == Dtype::fp16 ? float_to_fp16(value) : float_to_bf16(value);
  std::memcpy(target, &bits, sizeof bits);
}

void store_saturating(Dtype dtype, std::span<const float> values, std::byte* target) {
  const auto largest = static_cast<float>(largest_finite(dtype));
  for (const float value : values) {
    store(dtype, std::clamp(value, -largest, largest), target);
    target += bytes_of(dtype);
  }
}

float round_to(Dtype dtype, float value) {
  std::array<std::byte, sizeof value> stored{};
  store(dtype, value, stored.data());
  return load(dtype, stored.data());
}

}  // namespace attnfuzz
