// The stages that both tensor-core kernels of the backward pass are made of.
//
// In an mma tile of 16 x 8, lane l holds columns 2 * (l % 4) and the next, of rows l / 4 and l / 4 + 8.
#pragma once

#include "../src/staging.hpp"
#include "gradients.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// A warp computes P and dX in patches of 16 or 32 rows by this many keys.
constexpr int kPatchKeys = 32;

/// The two orders in which ldmatrix can read the quarters of a 16 x 16 block. Each returns a lane's address
/// in the block at `corner`. `downwards` gives a left operand, or a right one if it is loaded transposed.
/// `sideways` gives a right operand, or a left one if it is loaded transposed.
SIMT_DEVICE Place downwards(Place corner, int lane) {
  return {corner.line + lane % 16, corner.column + lane / 16 * 8};
}

SIMT_DEVICE Place sideways(Place corner, int lane) {
  return {corner.line + lane / 16 * 8 + lane % 8, corner.column + lane / 8 % 2 * 8};
}

/// Starts to copy the lines in `live` from `tensor`. Other lines, and columns from `size` on, get zeros.
template <int kThreads, class Buffer, class OffsetOf>
SIMT_DEVICE void start_loading_lines(const Input& tensor, int size, Span live, OffsetOf offset_of_line,
                                     int thread, Buffer& buffer) {
  const Place first{thread / 8, thread % 8 * 8};
  SIMT_UNROLL
  for (int lines = 0; lines < Buffer::kLines; lines += kThreads / 8) {
    const bool read = live.holds(first.line + lines);
    const Bits16* source =
        static_cast<const Bits16*>(tensor.data) + (offset_of_line(first.line + lines) + first.column);
    SIMT_UNROLL
    for (int columns = 0; columns < Buffer::kColumns; columns += 64)
      simt::copy_async(buffer.at(first, lines, columns), source + columns,
                       read && first.column + columns < size);
  }
}

/// Starts to copy a tile's rows of Q and dO, from `first` on.
template <int kThreads, class Buffer>
SIMT_DEVICE void start_loading_q_and_dout(const BackwardCall& call, Tile tile, int first, int thread,
                                          Buffer& q, Buffer& dout) {
  const Arguments& args = call.args;
  const Span live{0, tile.rows - first};
  start_loading_lines<kThreads>(
      args.q, args.qk_size, live, [&](int i) { return row_offset(call, tile, args.q, first + i); }, thread,
      q);
  start_loading_lines<kThreads>(
      call.dout, args.v_size, live, [&](int i) { return row_offset(call, tile, call.dout, first + i); },
      thread, dout);
}

/// Starts to copy those, and their terms.
template <int kThreads, int kRows, class Buffer>
SIMT_DEVICE void start_loading_rows(const BackwardCall& call, Tile tile, int first, int thread, Buffer& q,
                                    Buffer& dout, RowTerms (&terms)[kRows]) {
  start_loading_q_and_dout<kThreads>(call, tile, first, thread, q, dout);
  const Span live{0, tile.rows - first};
  constexpr uint32_t kPiecesEach = sizeof(RowTerms) / sizeof(simt::Bytes16);
  constexpr uint32_t kPieces = kRows * kPiecesEach;
  const auto* source = reinterpret_cast<const simt::Bytes16*>(call.terms + workspace_row(call, tile, first));
  SIMT_UNROLL
  for (uint32_t pieces = 0; pieces < kPieces; pieces += kThreads) {
    const uint32_t piece = (pieces + thread) % kPieces;
    simt::copy_async_if(kPieces % kThreads == 0 || pieces + thread < kPieces,
                        reinterpret_cast<simt::Bytes16*>(terms) + piece, source + piece,
                        live.holds(static_cast<int>(piece / kPiecesEach)));
  }
}

/// Starts to copy K and V from key `first` on, with zeros for the keys outside `seen`.
template <int kThreads, class Buffer>
SIMT_DEVICE void start_loading_kv(const Arguments& args, Tile tile, int first, Span seen, int thread,
                                  Buffer& k, Buffer& v) {
  const Span live{seen.begin - first, seen.end - first};
  start_loading_lines<kThreads>(
      args.k, args.qk_size, live, [&](int i) { return key_offset(tile, args.k, first + i); }, thread, k);
  start_loading_lines<kThreads>(
      args.v, args.v_size, live, [&](int i) { return key_offset(tile, args.v, first + i); }, thread, v);
}

/// P and dX for some rows and kPatchKeys keys, in the registers of one warp. Both start as zeros.
template <class Element, int kRows, int kColumns>
class Patch {
 public:
  using Values = float[kRows / 16][kPatchKeys / 8][4];
  Values weights = {};
  Values dx = {};

  /// In shared memory, the patch's rows start at line `row_line` and its keys at line `key_line`.
  SIMT_DEVICE Patch(int row_line, int key_line, int lane)
      : lane_(lane), rows_(downwards({row_line, 0}, lane)), keys_(sideways({key_line, 0}, lane)) {}

  /// The first stage, which leaves the dot products in `weights`.
  template <class RowBuffer, class KeyBuffer>
  SIMT_DEVICE void multiply_keys(RowBuffer& q, KeyBuffer& k) {
    multiply(q, k, weights);
  }

  /// The second stage. `terms` and `first_key` belong to the patch's first row and key. `use` is called at
  /// the end of each branch, so that its products can overlap with the exponentials.
  template <class RowBuffer, class KeyBuffer, class Use>
  SIMT_DEVICE void finish(const BackwardCall& call, RowBuffer& dout, KeyBuffer& v, const RowTerms* terms,
                          int first_key, Use use) {
    const Span top = terms[0].scoring.keys;
    const Span bottom = terms[kRows - 1].scoring.keys;
    const bool masked = bottom.begin > first_key || lesser(top.end, bottom.end) < first_key + kPatchKeys;
    if (masked || call.scoring.capped || call.scoring.biased || call.args.temperature_len > 0) {
      multiply(dout, v, dx);
      differentiate_rows(call, terms + lane_ / 4, first_key + lane_ % 4 * 2);
      return use();
    }
    each_value(terms + lane_ / 4, [&](const RowTerms& row, float& x, float) {
      x = weight_of(x * call.scoring.scale_gain - row.shift);
    });
    multiply(dout, v, dx);
    each_value(terms + lane_ / 4,
               [](const RowTerms& row, float weight, float& dp) { dp = (dp - row.delta) * weight; });
    use();
  }

 private:
  template <class RowBuffer, class KeyBuffer>
  SIMT_DEVICE void multiply(RowBuffer& left, KeyBuffer& right, Values& dots) const {
    simt::mma_from_shared<Element, kColumns / 16>(
        dots, [&](int step, int m) { return left.at(rows_, 16 * m, 16 * step); },
        [&](int step, int n) { return right.at(keys_, 16 * n, 16 * step); });
  }

  /// The i-th of the lane's values in its r-th row.
  static SIMT_DEVICE float& at(Values& values, int r, int i) {
    return values[r / 2][i / 2][r % 2 * 2 + i % 2];
  }

  template <class Function>
  SIMT_DEVICE void each_value(const RowTerms* terms, Function function) {
    SIMT_UNROLL
    for (int r = 0; r < kRows / 8; ++r, terms += 8) {
      SIMT_UNROLL
      for (int i = 0; i < kPatchKeys / 4; ++i) function(*terms, at(weights, r, i), at(dx, r, i));
    }
  }

  SIMT_DEVICE void differentiate_rows(const BackwardCall& call, const RowTerms* terms, int first_key) {
    SIMT_UNROLL
    for (int r = 0; r < kRows / 8; ++r, terms += 8) {
      float row_x[kPatchKeys / 4];
      float row_dx[kPatchKeys / 4];
      SIMT_UNROLL
      for (int i = 0; i < kPatchKeys / 4; ++i) {
        row_x[i] = at(weights, r, i);
        row_dx[i] = at(dx, r, i);
      }
      differentiate(call, *terms, row_x, row_dx, [=](int i) { return first_key + i / 2 * 8 + i % 2; });
      SIMT_UNROLL
      for (int i = 0; i < kPatchKeys / 4; ++i) {
        at(weights, r, i) = row_x[i];
        at(dx, r, i) = row_dx[i];
      }
    }
  }

  int lane_;
  Place rows_;
  Place keys_;
};

/// Rounds a warp's values, times `factor`, into `buffer` from `corner` on.
template <class Element, int kM, int kN, class Buffer>
SIMT_DEVICE void stage_values(const float (&values)[kM][kN][4], float factor, int lane, Buffer& buffer,
                              Place corner) {
  const Place first{corner.line + lane / 4, corner.column + lane % 4 * 2};
  SIMT_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    SIMT_UNROLL
    for (int n = 0; n < kN; ++n) {
      const float* pair = &values[r / 2][n][r % 2 * 2];
      simt::store_vector(buffer.at(first, 8 * r, 8 * n),
                         simt::pack<Element>(pair[0] * factor, pair[1] * factor));
    }
  }
}

/// Writes a warp's sums, times `factor`, to the lines of `tensor` below `end_line`. They pass through the
/// part of `buffer` from `corner` on, which turns each lane's scattered pairs into contiguous 16-byte stores.
template <class Element, int kM, int kN, class Buffer, class OffsetOf>
SIMT_DEVICE void store_sums(const float (&sums)[kM][kN][4], float factor, int lane, Buffer& buffer,
                            Place corner, const Output& tensor, int size, int end_line,
                            OffsetOf offset_of_line) {
  if (corner.line >= end_line || corner.column >= size) return;
  stage_values<Element>(sums, factor, lane, buffer, corner);
  simt::sync_warp();
  const int end_column = lesser(corner.column + 8 * kN, size);
  for (int line = corner.line + lane / 8; line < lesser(corner.line + 16 * kM, end_line); line += 4) {
    Bits16* target = static_cast<Bits16*>(tensor.data) + offset_of_line(line);
    for (int column = corner.column + lane % 8 * 8; column < end_column; column += 64)
      simt::store_vector(target + column, simt::load_vector<simt::Bytes16>(buffer.at({line, column})));
  }
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
