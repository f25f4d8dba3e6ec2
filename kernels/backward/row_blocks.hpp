// The tensor-core kernel that computes dQ in the deterministic mode. A block keeps a tile of Q and dO in
// shared memory, and steps through their keys. It computes dX again, so that one warp sums all of a row.
#pragma once

#include "operands.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

template <int kColumnCount, int kRowCount, int kWarpRowCount, bool kSwizzle>
struct RowShape {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kRows = kRowCount;
  static constexpr int kWarpRows = kWarpRowCount;
  static constexpr int kThreads = kRows / kWarpRows * kWarpSize;

  struct Shared {
    Lines<Bits16, kRows, kColumns, kSwizzle> q;  ///< At the end, dQ.
    Lines<Bits16, kRows, kColumns, kSwizzle> dout;
    Lines<Bits16, kPatchKeys, kColumns, kSwizzle> k[2];  ///< For this step and the next.
    Lines<Bits16, kPatchKeys, kColumns, kSwizzle> v[2];
    RowTerms terms[kRows];
    Tile tile;  ///< It is kept here because the accumulators leave too few registers for it.
  };
};

/// dQ gains dX * K.
template <class Element, int kM, int kN, class Buffer>
SIMT_DEVICE void add_keys(const float (&dx)[kM][kPatchKeys / 8][4], Buffer& k, int lane,
                          float (&dq)[kM][kN][4]) {
  SIMT_UNROLL
  for (int step = 0; step < kPatchKeys / 16; ++step) {
    // Two adjacent accumulator tiles already have the register layout of a left operand.
    uint32_t a[kM][4];
    SIMT_UNROLL
    for (int i = 0; i < 4 * kM; ++i) {
      const float* pair = &dx[i / 4][2 * step + i / 2 % 2][i % 2 * 2];
      a[i / 4][i % 4] = simt::pack<Element>(pair[0], pair[1]);
    }
    uint32_t b[kN / 2][4];
    simt::load_matrices_transposed(b, [&](int n) { return k.at(downwards({}, lane), 16 * step, 16 * n); });
    simt::mma<Element>(dq, a, b);
  }
}

template <class S, class Element>
SIMT_KERNEL(S::kThreads, 256 / S::kThreads)
void row_blocks_kernel(SIMT_CONSTANT(BackwardCall) call, int64_t first_block) {
  auto& shared = *simt::shared_memory<typename S::Shared>();
  const unsigned thread = simt::thread_index();
  if (thread == 0) shared.tile = find_tile<S::kRows>(call, first_block + simt::block_index().x);
  simt::sync_block();
  const Tile& tile = shared.tile;
  if (tile.rows == 0) return;

  const Span keys = keys_of(call, tile);
  const auto start_loading_step = [&](int first, int turn) {
    start_loading_kv<S::kThreads>(call.args, tile, first, keys, thread, shared.k[turn], shared.v[turn]);
    simt::commit_copies();
  };
  if (keys.begin < keys.end) {
    start_loading_rows<S::kThreads>(call, tile, 0, thread, shared.q, shared.dout, shared.terms);
    start_loading_step(keys.begin, 0);
  }

  const int lane = thread % kWarpSize;
  const int line = thread / kWarpSize * S::kWarpRows;
  float dq[S::kWarpRows / 16][S::kColumns / 8][4] = {};
  for (int first = keys.begin, turn = 0; first < keys.end; first += kPatchKeys, turn ^= 1) {
    simt::wait_copies();
    simt::sync_block();
    if (line >= tile.rows) {
      start_loading_step(first + kPatchKeys, turn ^ 1);
      continue;
    }
    Patch<Element, S::kWarpRows, S::kColumns> patch(line, 0, lane);
    patch.multiply_keys(shared.q, shared.k[turn]);
    // Here the products hide the cost of starting the copies. After the last step, those read nothing.
    start_loading_step(first + kPatchKeys, turn ^ 1);
    patch.finish(call, shared.dout, shared.v[turn], shared.terms + line, first,
                 [&] { add_keys<Element>(patch.dx, shared.k[turn], lane, dq); });
  }
  simt::wait_copies();
  store_sums<Element>(dq, call.args.softmax_scale, lane, shared.q, {line, 0}, call.dq, call.args.qk_size,
                      tile.rows, [&](int row) { return row_offset(call, tile, call.dq, row); });
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
