// Loads mma operands from shared memory. They always have Q's type, even if K and V are stored as FP8.
//
// ldmatrix moves 16-bit units, so with FP8 a lane receives other columns than mma expects. Instead of
// shuffling them, the kernel permutes Q's columns to match K's, and undoes V's order in the final store.
#pragma once

#include "staging.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// Calls `stage` with the FP8 format of K and V, which 16-bit shapes ignore. On the GPU it is compiled once
/// for each format, so that the conversions need no branch and can overlap with the products.
template <class S, class Stage>
SIMT_DEVICE void with_format(const Call& call, Stage stage) {
#ifdef ATTNFUZZ_SIMT_CPU
  stage(fp8_format(call.kv_dtype));
#else
  if (S::kFp8 && call.kv_dtype == Dtype::e5m2) return stage(simt::Fp8::e5m2);
  stage(simt::Fp8::e4m3);
#endif
}

/// Adds to `dots` the products of the warp's rows and all keys, over 16 columns from first.column + column.
template <class Element, class S, class Dots>
SIMT_DEVICE void multiply_columns(Staging<S>& staging, simt::Fp8 format, int lane, Place first, int column,
                                  Dots& dots) {
  uint32_t q_fragments[S::kWarpRows / 16][4];
  simt::load_matrices(q_fragments, [&](int m) {
    return staging.q.at({first.line + lane % 16, first.column + lane / 16 * 8}, 16 * m, column);
  });
  if constexpr (S::kFp8) {
    uint32_t packed[S::kKeys / 32][4];
    uint32_t k_fragments[S::kKeys / 8][2];
    simt::load_matrices(packed, [&](int n) { return staging.k.at({lane, 0}, 32 * n, column); });
    simt::widen<Element, simt::Pairs::adjacent>(k_fragments, packed, format);
    simt::mma<Element>(dots, q_fragments, k_fragments);
  } else {
    uint32_t k_fragments[S::kKeys / 16][4];
    simt::load_matrices(k_fragments, [&](int n) {
      return staging.k.at({lane / 16 * 8 + lane % 8, first.column + lane / 8 % 2 * 8}, 16 * n, column);
    });
    simt::mma<Element>(dots, q_fragments, k_fragments);
  }
}

/// Loads V for the 16 keys from `key` on and the warp's columns. With FP8, each 16 columns become one tile of
/// the even columns and one of the odd columns.
template <class Element, class S>
SIMT_DEVICE void load_values(Staging<S>& staging, simt::Fp8 format, int lane, int first_column, int key,
                             uint32_t (&fragments)[S::kWarpColumns / 16][4]) {
  constexpr int kPiece = kPieceOf<typename S::Stored>;
  const auto line_of = [&](int n) {
    return staging.v.at({lane % 16, first_column + lane / 16 * kPiece}, key, 2 * kPiece * n);
  };
  if constexpr (S::kFp8) {
    uint32_t packed[S::kWarpColumns / 32][4];
    uint32_t wide[S::kWarpColumns / 8][2];
    simt::load_matrices_transposed(packed, line_of);
    simt::widen<Element, simt::Pairs::alternate>(wide, packed, format);
    SIMT_UNROLL
    for (int i = 0; i < S::kWarpColumns / 4; ++i)
      fragments[i / 4][i % 4] = wide[i / 4 * 2 + i % 2][i / 2 % 2];
  } else {
    simt::load_matrices_transposed(fragments, line_of);
  }
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
