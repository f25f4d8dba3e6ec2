// The two 8-bit formats of the OCP standard, on both back ends. Every conversion is exact, also of NaN.
#pragma once

#include "../simt.hpp"

// NOLINTNEXTLINE(modernize-concat-nested-namespaces): device code may be compiled as C++17.
namespace attnfuzz::simt {

/// e4m3 has no infinity, and one NaN of each sign. e5m2 is the upper half of fp16.
enum class Fp8 { e4m3, e5m2 };

inline namespace SIMT_BACK_END {

SIMT_DEVICE float to_float(Fp8 format, std::uint8_t bits) {
  const std::uint32_t byte = bits;
  if (format == Fp8::e5m2) return to_float(Half{static_cast<std::uint16_t>(byte << 8U)});
  // With its fields moved to those of fp16 it is 2^8 times too small, whether it is subnormal or not.
  const std::uint32_t magnitude = (byte & 0x7fU) == 0x7fU ? 0x7fffU : (byte & 0x7fU) << 7U;
  return to_float(Half{static_cast<std::uint16_t>((byte & 0x80U) << 8U | magnitude)}) * 256;
}

}  // namespace SIMT_BACK_END
}  // namespace attnfuzz::simt
