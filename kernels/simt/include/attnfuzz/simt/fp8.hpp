// The two 8-bit formats of the OCP standard, on both back ends. Every conversion is exact, and keeps NaN and
// infinity.
#pragma once

#include <array>

#include "../simt.hpp"

namespace attnfuzz::simt {

/// e4m3 has no infinity, and one NaN of each sign. e5m2 is the upper half of fp16.
enum class Fp8 { e4m3, e5m2 };

/// How a word's bytes are paired when it is widened to two words: (0, 1) and (2, 3), or (0, 2) and (1, 3).
enum class Pairs { adjacent, alternate };

inline namespace SIMT_BACK_END {

SIMT_DEVICE float to_float(Fp8 format, std::uint8_t bits) {
  const std::uint32_t byte = bits;
  if (format == Fp8::e5m2) return to_float(Half{static_cast<std::uint16_t>(byte << 8U)});
  // Moving the fields to their places in fp16 gives 2^-8 times the value, for subnormals too.
  const std::uint32_t magnitude = (byte & 0x7fU) == 0x7fU ? 0x7fffU : (byte & 0x7fU) << 7U;
  return to_float(Half{static_cast<std::uint16_t>((byte & 0x80U) << 8U | magnitude)}) * 256;
}

#ifndef __CUDACC__

namespace detail {

template <class T>
const std::array<T, 256>& widened_codes(Fp8 format) {
  static const auto tables = [] {
    std::array<std::array<T, 256>, 2> all{};
    for (int i = 0; i < 512; ++i)
      all[i / 256][i % 256] = from_float<T>(to_float(static_cast<Fp8>(i / 256), i % 256));
    return all;
  }();
  return tables[static_cast<int>(format)];
}

}  // namespace detail

/// Turns each word of four FP8 values, as `load_matrices` gives them, into two words of two T.
template <class T, Pairs kPairs, int kCount>
SIMT_STAGE void widen(std::uint32_t (&wide)[4 * kCount][2], const std::uint32_t (&packed)[kCount][4],
                      Fp8 format) {
  const std::array<T, 256>& codes = detail::widened_codes<T>(format);
  for (int i = 0; i < 4 * kCount; ++i) {
    const auto byte = [&](unsigned n) -> std::uint32_t {
      return codes[packed[i / 4][i % 4] >> 8 * n & 0xffU].bits;
    };
    wide[i][0] = byte(0) | byte(kPairs == Pairs::adjacent ? 1 : 2) << 16U;
    wide[i][1] = byte(kPairs == Pairs::adjacent ? 2 : 1) | byte(3) << 16U;
  }
}

#else

namespace detail {

template <Pairs kPairs>
SIMT_DEVICE void e5m2_to_halves(std::uint32_t (&halves)[2], std::uint32_t word) {
  halves[0] = __byte_perm(word, 0, kPairs == Pairs::adjacent ? 0x1404 : 0x2404);
  halves[1] = __byte_perm(word, 0, kPairs == Pairs::adjacent ? 0x3424 : 0x3414);
}

template <Pairs kPairs>
SIMT_DEVICE void e4m3_to_halves(std::uint32_t (&halves)[2], std::uint32_t word) {
#if __CUDA_ARCH__ >= 890
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(halves[0]), "=r"(halves[1])
      : "r"(kPairs == Pairs::adjacent ? word : __byte_perm(word, 0, 0x3120)));
#else
  // This follows `to_float`. The addition carries into the exponent's top bit only for NaN.
  e5m2_to_halves<kPairs>(halves, word);
  SIMT_UNROLL
  for (std::uint32_t& pair : halves) {
    const std::uint32_t magnitudes = pair >> 1U & 0x3f803f80U;
    pair = (pair & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
  }
#endif
}

/// Converts four fp16 values that are exact in bf16, by taking the upper half of each as a float.
template <Pairs kPairs>
SIMT_DEVICE void halves_to_bfloat16(std::uint32_t (&words)[2]) {
  const auto bits = [&](int i) {
    return __float_as_uint(to_float(Half{static_cast<std::uint16_t>(words[i / 2] >> i % 2 * 16)}));
  };
  const std::uint32_t first = __byte_perm(bits(0), bits(kPairs == Pairs::adjacent ? 1 : 2), 0x7632);
  words[1] = __byte_perm(bits(kPairs == Pairs::adjacent ? 2 : 1), bits(3), 0x7632);
  words[0] = first;
}

}  // namespace detail

template <class T, Pairs kPairs, int kCount>
SIMT_DEVICE void widen(std::uint32_t (&wide)[4 * kCount][2], const std::uint32_t (&packed)[kCount][4],
                       Fp8 format) {
  // For bf16, the last conversion can reorder the values at no cost, so the pairing is left to it.
  constexpr Pairs kHalves = std::is_same_v<T, Half> ? kPairs : Pairs::adjacent;
  if (format == Fp8::e4m3) {
    SIMT_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) detail::e4m3_to_halves<kHalves>(wide[i], packed[i / 4][i % 4]);
  } else {
    SIMT_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) detail::e5m2_to_halves<kHalves>(wide[i], packed[i / 4][i % 4]);
  }
  if constexpr (std::is_same_v<T, BFloat16>) {
    SIMT_UNROLL
    for (auto& words : wide) detail::halves_to_bfloat16<kPairs>(words);
  }
}

#endif

}  // namespace SIMT_BACK_END
}  // namespace attnfuzz::simt
