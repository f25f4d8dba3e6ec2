// The main tensor-core kernel of the backward pass. A block keeps a tile of K and V in shared memory and
// their gradients in registers, and steps through the rows that see them, of all the query heads in the
// group.
//
// Each step has two phases. First the warps compute patches of P and dX, and round them into shared memory.
// Then half of the warps add to dV and half to dK, and all add their share of dX * K to the sums for dQ.
#pragma once

#include "key_tiles.hpp"
#include "operands.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// Shared memory's bandwidth bounds this kernel. A warp's part of dK or dV is therefore as large as its
/// registers allow, and square, which loads the fewest operands for each product.
constexpr int kSumsSide = 64;
/// The same for a warp's part of dQ, which needs registers alongside those sums.
constexpr int kDqSide = 32;

/// Smaller heads are padded with zeros to kColumns.
template <int kColumnCount, int kKeyCount, int kRowCount, int kPatchRowCount, bool kSwizzle>
struct KeyShape {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kRows = kRowCount;  ///< In one step.
  static constexpr int kPatchRows = kPatchRowCount;
  static constexpr int kWarps = 2 * (kKeys / kSumsSide) * (kColumns / kSumsSide);
  static constexpr int kThreads = kWarps * kWarpSize;

  /// The first index is 0 for what dK needs, and 1 for what dV needs.
  struct Shared {
    Lines<Bits16, kKeys, kColumns, kSwizzle> keys[2];     ///< K and V. At the end, dK and dV.
    Lines<Bits16, kRows, kColumns, kSwizzle> rows[2][2];  ///< Q and dO, each for this step and the next.
    Lines<Bits16, kRows, kKeys, kSwizzle> factors[2];     ///< dX and P.
    RowTerms terms[kRows];
    KeyTile tile;  ///< It is kept here because the accumulators leave too few registers for it.
  };
};

template <class S, class Element>
class KeyWarp {
 public:
  SIMT_DEVICE KeyWarp(typename S::Shared& shared, int thread)
      : shared_(shared), lane_(thread % kWarpSize), warp_(thread / kWarpSize) {}

  SIMT_DEVICE void compute_factors(const BackwardCall& call, int turn, int live_rows) const {
    constexpr int kAcross = S::kKeys / kPatchKeys;
    SIMT_KEEP_LOOP
    for (int i = 0; i < S::kRows / S::kPatchRows * kAcross; i += S::kWarps) {
      const Place corner{(i + warp_) / kAcross * S::kPatchRows, (i + warp_) % kAcross * kPatchKeys};
      Patch<Element, S::kPatchRows, S::kColumns> patch;
      patch.compute(call, shared_.rows[0][turn], shared_.rows[1][turn], corner.line, shared_.keys[0],
                    shared_.keys[1], corner.column, shared_.terms + corner.line, live_rows - corner.line,
                    shared_.tile.keys.begin + corner.column, lane_);
      stage_values<Element>(patch.dx, 1, lane_, shared_.factors[0], corner);
      stage_values<Element>(patch.weights, 1, lane_, shared_.factors[1], corner);
    }
  }

  /// dK gains dX' * Q, and dV gains P' * dO.
  SIMT_DEVICE void add_to_sums(int turn) {
    if (corner().line >= live_keys()) return;
    const Place left = sideways({0, corner().line}, lane_);
    const Place right = downwards({0, corner().column}, lane_);
    SIMT_UNROLL
    for (int row = 0; row < S::kRows; row += 16) {
      uint32_t a[kSumsSide / 16][4];
      uint32_t b[kSumsSide / 16][4];
      simt::load_matrices_transposed(a, [&](int m) { return shared_.factors[role()].at(left, row, 16 * m); });
      simt::load_matrices_transposed(
          b, [&](int n) { return shared_.rows[role()][turn].at(right, row, 16 * n); });
      simt::mma<Element>(sums_, a, b);
    }
  }

  /// `sums` points to the step's first row in `dq_sums`.
  SIMT_DEVICE void add_to_dq(float* sums, int columns, int live_rows) const {
    constexpr int kAcross = S::kColumns / kDqSide;
    SIMT_KEEP_LOOP
    for (int i = 0; i < S::kRows / kDqSide * kAcross; i += S::kWarps) {
      const Place corner{(i + warp_) / kAcross * kDqSide, (i + warp_) % kAcross * kDqSide};
      if (corner.line >= live_rows || corner.column >= columns) continue;
      float dq[kDqSide / 16][kDqSide / 8][4] = {};
      multiply_keys(corner, dq);
      const int first_row = corner.line + lane_ / 4;
      float* first = sums + (first_row * columns + corner.column + lane_ % 4 * 4);
      SIMT_UNROLL
      for (int r = 0; r < kDqSide / 8; ++r) {
        SIMT_UNROLL
        for (int n = 0; n < kDqSide / 8; n += 2) {
          const int pair = r % 2 * 2;
          const float* low = &dq[r / 2][n][pair];
          const float* high = &dq[r / 2][n + 1][pair];
          if (first_row + 8 * r < live_rows && corner.column + 8 * n < columns)
            simt::atomic_add(first + (8 * r * columns + 8 * n), {low[0], low[1], high[0], high[1]});
        }
      }
    }
  }

  SIMT_DEVICE void store(const BackwardCall& call) const {
    const Arguments& args = call.args;
    const bool dk = role() == 0;
    const Output& tensor = dk ? call.dk : call.dv;
    const KeyTile& tile = shared_.tile;
    store_sums<Element>(sums_, dk ? args.softmax_scale : 1, lane_, shared_.keys[role()], corner(), tensor,
                        dk ? args.qk_size : args.v_size, live_keys(),
                        [&](int line) { return key_offset(tile.rows, tensor, tile.keys.begin + line); });
  }

 private:
  /// 0 if the warp sums dK, and 1 if it sums dV.
  SIMT_DEVICE int role() const { return warp_ / (S::kWarps / 2); }

  /// The first key and column of the warp's sums.
  SIMT_DEVICE Place corner() const {
    constexpr int kAcross = S::kColumns / kSumsSide;
    return {warp_ % (S::kWarps / 2) / kAcross * kSumsSide, warp_ % kAcross * kSumsSide};
  }

  SIMT_DEVICE int live_keys() const { return shared_.tile.keys.end - shared_.tile.keys.begin; }

  SIMT_DEVICE void multiply_keys(Place corner, float (&dq)[kDqSide / 16][kDqSide / 8][4]) const {
    const Place left = downwards({corner.line, 0}, lane_);
    const Place right = downwards({0, corner.column}, lane_);
    SIMT_UNROLL
    for (int key = 0; key < S::kKeys; key += 16) {
      uint32_t a[kDqSide / 16][4];
      uint32_t b[kDqSide / 16][4];
      simt::load_matrices(a, [&](int m) { return shared_.factors[0].at(left, 16 * m, key); });
      simt::load_matrices_transposed(b, [&](int n) { return shared_.keys[0].at(right, key, 16 * n); });
      simt::mma<Element>(dq, a, b);
    }
  }

  typename S::Shared& shared_;
  int lane_;
  int warp_;
  float sums_[kSumsSide / 16][kSumsSide / 8][4] = {};
};

template <class S, class Element>
SIMT_KERNEL(S::kThreads, 256 / S::kThreads)
void key_blocks_kernel(SIMT_CONSTANT(KeyCall) call, int64_t first_block) {
  auto& shared = *simt::shared_memory<typename S::Shared>();
  const int thread = simt::thread_index();
  if (thread == 0) shared.tile = find_key_tile<S::kKeys>(call, first_block + simt::block_index().x);
  simt::sync_block();
  const KeyTile& tile = shared.tile;
  if (tile.keys.begin == tile.keys.end) return;

  const int rows = tile.rows.rows;
  const auto start_loading_step = [&](int first, int turn) {
    start_loading_rows<S::kThreads>(call, tile.rows, first, thread, shared.rows[0][turn],
                                    shared.rows[1][turn], shared.terms);
    simt::commit_copies();
  };
  if (rows > 0) {
    start_loading_kv<S::kThreads>(call.args, tile.rows, tile.keys.begin, tile.seen, thread, shared.keys[0],
                                  shared.keys[1]);
    start_loading_step(0, 0);
  }

  KeyWarp<S, Element> warp(shared, thread);
  const int columns = sum_columns(call.args.qk_size);
  for (int first = 0, turn = 0; first < rows; first += S::kRows, turn ^= 1) {
    simt::wait_copies();
    simt::sync_block();
    warp.compute_factors(call, turn, rows - first);
    simt::sync_block();
    if (first + S::kRows < rows) start_loading_step(first + S::kRows, turn ^ 1);
    if (call.dq_sums != nullptr)
      warp.add_to_dq(call.dq_sums + workspace_row(call, tile.rows, first) * columns, columns, rows - first);
    warp.add_to_sums(turn);
  }
  simt::sync_block();
  warp.store(call);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
