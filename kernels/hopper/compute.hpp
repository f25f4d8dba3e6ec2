// The main loop of the warpgroups that compute attention.
#pragma once

#include "rows.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

template <class S>
class Warpgroup {
 public:
  /// `warp` is counted from the first computing warp.
  SIMT_DEVICE Warpgroup(const Parameters& parameters, Shared<S>& shared, int warp, int lane)
      : parameters_(parameters), shared_(shared), group_(warp / 4), first_row_(16 * warp), lane_(lane) {}

  SIMT_DEVICE void run() {
    if (group_ == S::kWarpgroups - 1) hand_over_tensor_cores();
    take_queries(0);
    shared_.k_ring.wait_for_contents(0);
    start_scores();
    for (unsigned turn = 0;; ++turn) {
      finish_scores();
      const Work work = shared_.wait_for_work(turn);
      if (work.tile.rows == 0) return;
      attend(turn, work);
    }
  }

 private:
  using Element = typename S::Element;
  using Queries = typename Shared<S>::Queries;
  using Keys = typename Shared<S>::Keys;

  SIMT_DEVICE void take_queries(unsigned turn) {
    shared_.q_loaded[turn % 2].wait(turn / 2);
    q_ = shared_.q[turn % 2].descriptor() + Queries::step(64 * group_, 0);
  }

  /// Finishes a tile whose first scores are ready. It starts the next tile's first scores, to overlap them
  /// with the store. After the last tile the loaders signal stale Q and K, and those scores are never read.
  SIMT_DEVICE void attend(unsigned turn, const Work& work) {
    LaneRows<S> rows(parameters_, shared_.rows[turn % 3] + first_row_, lane_);
#pragma unroll 1
    for (int first = work.first_key();; first += kKeys) {
      rows.weigh(scores_, first);
      const bool is_last = work.keys.end - first <= kKeys;
      if (is_last) take_queries(turn + 1);
      shared_.v_ring.wait_for_contents(step_);
      wait_for_tensor_cores();
      start_values(rows);
      shared_.k_ring.wait_for_contents(++step_);
      start_scores();
      hand_over_tensor_cores();
      wait_products<1>();
      pin(rows.out);
      pin(rows.weights);
      shared_.v_ring.give_back(step_ - 1);
      if (is_last) break;
      finish_scores();
    }
    rows.store(shared_.q[turn % 2], shared_.out_offsets[turn % 3], first_row_, work.tile.rows - first_row_);
    shared_.work_ring.give_back(turn);
  }

  SIMT_DEVICE void start_scores() {
    const uint32_t k = shared_.k[step_ % S::kStages].descriptor();
    pin(scores_);
    begin_products();
    multiply_keys<Element, false>(scores_, q_, k);
    SIMT_UNROLL
    for (int column = 16; column < S::kColumns; column += 16)
      multiply_keys<Element, true>(scores_, q_ + Queries::step(0, column), k + Keys::step(0, column));
    commit_products();
  }

  SIMT_DEVICE void finish_scores() {
    wait_products<0>();
    pin(scores_);
    shared_.k_ring.give_back(step_);
  }

  SIMT_DEVICE void start_values(LaneRows<S>& rows) {
    const uint32_t v = shared_.v[step_ % S::kStages].descriptor();
    pin(rows.out);
    pin(rows.weights);
    begin_products();
    SIMT_UNROLL
    for (int key = 0; key < kKeys; key += 16)
      multiply_values<Element>(rows.out, rows.weights + key / 4, v + Keys::step(key, 0));
    commit_products();
  }

  /// Warpgroups take turns to start their products, so that one's softmax overlaps another's products. They
  /// use named barriers from 1 up, because __syncthreads uses barrier 0.
  SIMT_DEVICE void wait_for_tensor_cores() const { wait_at(1 + group_, 2 * kWarpgroupSize); }
  SIMT_DEVICE void hand_over_tensor_cores() const {
    pass(1 + (group_ + 1) % S::kWarpgroups, 2 * kWarpgroupSize);
  }

  const Parameters& parameters_;
  Shared<S>& shared_;
  int group_;
  int first_row_;
  int lane_;
  uint32_t q_ = 0;  ///< The wgmma descriptor of the Q rows that are scored next.
  Scores scores_;
  unsigned step_ = 0;  ///< Counts steps over all tiles.
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
