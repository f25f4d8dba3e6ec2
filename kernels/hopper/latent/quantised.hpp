// Fills a half of a step from FlashMLA's cache of 656 bytes a key.
//
// Such a key has 512 codes in e4m3, an fp32 scale for each 128 of them, and then 64 columns in bf16. A lane
// widens 16 codes at a time into two pieces. It first has the codes copied to one of those pieces and their
// scale to the other, so that the loads in flight take neither registers nor further shared memory.
#pragma once

#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent::quantised {

constexpr int kBlock = 128;
constexpr int kScalesByte = kTailColumn;
constexpr int kTailByte = kScalesByte + 4 * kTailColumn / kBlock;

/// Four lanes share a line. The swizzle then gives eight neighbouring lanes different banks.
SIMT_DEVICE Place place_of(int first_line, int lane) { return {first_line + lane / 4, lane % 4 * 16}; }

/// Starts to copy the codes of 16 keys from `first_code` on. Lane n passes key n, or null if it is invalid.
SIMT_DEVICE void start_copies(const char* own_key, int first_code, Half& half, int first_line, int lane) {
#pragma unroll 1
  for (int lines = 0; lines < 16; lines += 8) {
    const Place place = place_of(first_line + lines, lane);
    const char* key = simt::shuffle(own_key, lines + lane / 4);
    const char* codes = key + (first_code + place.column);
    const char* scales = key + (kScalesByte + first_code / kBlock * 4);
    SIMT_UNROLL
    for (int column = 0; column < kHalfColumns; column += Half::kWidth) {
      simt::copy_async(half.at(place, 0, column), codes + column, key != nullptr);
      if (column % kBlock == 0)
        copy_word(half.at(place, 0, column + 8), scales + sizeof(float) * (column / kBlock), key != nullptr);
    }
  }
}

/// Widens the codes to bf16, once the lane's own copies have landed. The scales are powers of two, so it is
/// exact.
SIMT_DEVICE void widen(Half& half, int first_line, int lane) {
#pragma unroll 1
  for (int lines = 0; lines < 16; lines += 8) {
    const Place place = place_of(first_line + lines, lane);
    uint32_t scale = 0;
    SIMT_UNROLL
    for (int column = 0; column < kHalfColumns; column += Half::kWidth) {
      Bits16* first = half.at(place, 0, column);
      Bits16* second = half.at(place, 0, column + 8);
      if (column % kBlock == 0) {
        const auto wide_scale = simt::load_vector<float>(second);
        scale = simt::pack<simt::BFloat16>(wide_scale, wide_scale);
      }
      const auto codes = simt::load_vector<uint4>(first);
      uint32_t pairs[4][2];
      simt::widen<simt::BFloat16, simt::Pairs::adjacent, 1>(pairs, {{codes.x, codes.y, codes.z, codes.w}},
                                                            simt::Fp8::e4m3);
      SIMT_UNROLL
      for (int n = 0; n < 8; ++n) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pairs[n / 2][n % 2]) : "r"(scale));
      simt::store_vector(first, uint4{pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]});
      simt::store_vector(second, uint4{pairs[2][0], pairs[2][1], pairs[3][0], pairs[3][1]});
    }
  }
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent::quantised
