// The main tensor-core kernel of the backward pass. A block keeps a tile of K and V in shared memory and
// their gradients in registers. It steps through the rows that see them, in all query heads of the group.
//
// Each step has two phases. First the warps compute patches of P and dX, and round them into shared memory.
// Then half of the warps add to dK and half to dV. Unless the call is deterministic, each warp also adds its
// part of dX * K to the sums for dQ, atomically.
#pragma once

#include "key_tiles.hpp"
#include "operands.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// All operands come from shared memory, whose bandwidth is scarce. A warp's part of dK or dV is therefore
/// square and as large as its registers allow, which loads the fewest operands for each product.
constexpr int kSumsSide = 64;
/// The rows in a warp's part of dQ.
constexpr int kDqRows = 32;

/// Smaller heads are padded with zeros to kColumns.
template <int kColumnCount, int kKeyCount, int kRowCount, int kPatchRowCount, bool kSwizzle>
struct KeyShape {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kRows = kRowCount;  ///< In one step.
  static constexpr int kPatchRows = kPatchRowCount;
  static constexpr int kWarps = 2 * (kKeys / kSumsSide) * (kColumns / kSumsSide);
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kDqColumns = kRows * kColumns / kWarps / kDqRows;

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
  using Dq = float[kDqRows / 16][S::kDqColumns / 8][4];

  SIMT_DEVICE KeyWarp(typename S::Shared& shared, int thread)
      : shared_(shared),
        lane_(thread % kWarpSize),
        warp_(thread / kWarpSize),
        live_keys_(shared.tile.keys.end - shared.tile.keys.begin) {}

  SIMT_DEVICE void compute_factors(const BackwardCall& call, int turn, int live_rows) const {
    constexpr int kAcross = S::kKeys / kPatchKeys;
    SIMT_KEEP_LOOP
    for (int i = 0; i < S::kRows / S::kPatchRows * kAcross; i += S::kWarps) {
      const Place corner{(i + warp_) / kAcross * S::kPatchRows, (i + warp_) % kAcross * kPatchKeys};
      Patch<Element, S::kPatchRows, S::kColumns> patch(corner.line, corner.column, lane_);
      if (corner.line < live_rows && corner.column < live_keys_) {
        patch.multiply_keys(shared_.rows[0][turn], shared_.keys[0]);
        patch.finish(call, shared_.rows[1][turn], shared_.keys[1], shared_.terms + corner.line,
                     shared_.tile.keys.begin + corner.column, [] {});
      }
      stage_values<Element>(patch.weights, 1, lane_, shared_.factors[1], corner);
      stage_values<Element>(patch.dx, 1, lane_, shared_.factors[0], corner);
    }
  }

  /// dK gains dX^T * Q, and dV gains P^T * dO. `meanwhile(i)` runs before the products of the i-th 16 rows.
  template <class Meanwhile>
  SIMT_DEVICE void add_to_sums(int turn, Meanwhile meanwhile) {
    const Place left = sideways({0, corner().line}, lane_);
    const Place right = downwards({0, corner().column}, lane_);
    SIMT_UNROLL
    for (int row = 0; row < S::kRows; row += 16) {
      uint32_t a[kSumsSide / 16][4];
      uint32_t b[kSumsSide / 16][4];
      simt::load_matrices_transposed(a, [&](int m) { return shared_.factors[role()].at(left, row, 16 * m); });
      simt::load_matrices_transposed(
          b, [&](int n) { return shared_.rows[role()][turn].at(right, row, 16 * n); });
      meanwhile(row / 16);
      simt::mma<Element>(sums_, a, b);
    }
  }

  /// Computes the warp's part of dX * K. `meanwhile(i)` runs after the products of the i-th 16 keys.
  template <class Meanwhile>
  SIMT_DEVICE void compute_dq(Dq& dq, Meanwhile meanwhile) const {
    const Place left = downwards({dq_corner().line, 0}, lane_);
    const Place right = downwards({0, dq_corner().column}, lane_);
    SIMT_UNROLL
    for (int key = 0; key < S::kKeys; key += 16) {
      uint32_t a[kDqRows / 16][4];
      uint32_t b[S::kDqColumns / 16][4];
      simt::load_matrices(a, [&](int m) { return shared_.factors[0].at(left, 16 * m, key); });
      simt::load_matrices_transposed(b, [&](int n) { return shared_.keys[0].at(right, key, 16 * n); });
      simt::mma<Element>(dq, a, b);
      meanwhile(key / 16);
    }
  }

  /// Adds one of kRows / 16 shares of `dq` to `sums`, which points to the step's first row in `dq_sums`.
  /// Padded columns hold zeros. They are added to the last real ones, which is cheaper than a branch.
  SIMT_DEVICE void add_to_dq(const Dq& dq, int share, float* sums, int columns, int live_rows) const {
    constexpr int kLaneRows = kDqRows / 8 / (S::kRows / 16);
    SIMT_UNROLL
    for (int r = share * kLaneRows; r < (share + 1) * kLaneRows; ++r) {
      const int row = dq_corner().line + 8 * r + lane_ / 4;
      // This branch also stops the compiler from issuing all the shares at once, which would stall the warp.
      if (row >= live_rows) continue;
      const int pair = r % 2 * 2;
      SIMT_UNROLL
      for (int n = 0; n < S::kDqColumns / 8; n += 2) {
        const int column = lesser(dq_corner().column + 8 * n, columns - kSumGranule) + lane_ % 4 * 4;
        const float* low = &dq[r / 2][n][pair];
        const float* high = &dq[r / 2][n + 1][pair];
        simt::atomic_add(sums + (row * columns + column), {low[0], low[1], high[0], high[1]});
      }
    }
  }

  SIMT_DEVICE void store(const BackwardCall& call) const {
    const Arguments& args = call.args;
    const bool dk = role() == 0;
    const Output& tensor = dk ? call.dk : call.dv;
    const KeyTile& tile = shared_.tile;
    store_sums<Element>(sums_, dk ? args.softmax_scale : 1, lane_, shared_.keys[role()], corner(), tensor,
                        dk ? args.qk_size : args.v_size, live_keys_,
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

  /// The first row and column of the warp's part of dQ.
  SIMT_DEVICE Place dq_corner() const {
    constexpr int kAcross = S::kColumns / S::kDqColumns;
    return {warp_ / kAcross * kDqRows, warp_ % kAcross * S::kDqColumns};
  }

  typename S::Shared& shared_;
  int lane_;
  int warp_;
  int live_keys_;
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
  // Under a causal mask all tiles have the same last rows, so starting there keeps a band's blocks in step.
  const int last_step = (divide_up(rows, S::kRows) - 1) * S::kRows;
  if (rows > 0) {
    start_loading_kv<S::kThreads>(call.args, tile.rows, tile.keys.begin, tile.seen, thread, shared.keys[0],
                                  shared.keys[1]);
    start_loading_step(last_step, 0);
  }

  KeyWarp<S, Element> warp(shared, thread);
  for (int first = last_step, turn = 0; first >= 0; first -= S::kRows, turn ^= 1) {
    simt::wait_copies();
    simt::sync_block();
    warp.compute_factors(call, turn, rows - first);
    simt::sync_block();

    // Copies and atomic additions are slow to issue, so they are placed among the products. A branch would
    // keep them apart, so the final step loads its own rows again.
    const auto load_next_at = [&](int moment) {
      return [&, moment](int i) {
        if (i == moment) start_loading_step(greater(first - S::kRows, 0), turn ^ 1);
      };
    };
    if (call.dq_sums == nullptr) {
      warp.add_to_sums(turn, load_next_at(0));
      continue;
    }
    const int columns = sum_columns(call.args.qk_size);
    float* sums = call.dq_sums + workspace_row(call, tile.rows, first) * columns;
    typename KeyWarp<S, Element>::Dq dq = {};
    warp.compute_dq(dq, load_next_at(2));
    warp.add_to_sums(turn, [&](int i) { warp.add_to_dq(dq, i, sums, columns, rows - first); });
  }
  simt::wait_copies();
  simt::sync_block();
  warp.store(call);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
