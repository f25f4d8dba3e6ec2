// The main loop of the warpgroups that compute attention.
#pragma once

#include "../softmax.hpp"
#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent {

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
  using Softmax = LaneSoftmax<Element, S::kKeys>;
  using Out = float[S::kColumns / 2];

  SIMT_DEVICE void take_queries(unsigned turn) {
    shared_.q_rings[group_].wait_for_contents(turn);
    publish_to_async_units();
    q_ = shared_.q[group_][turn % S::kQStages].descriptor();
  }

  /// Finishes a tile whose first scores are ready. It starts the next tile's first scores, to overlap them
  /// with the store. After the last tile the loaders signal stale Q and K, and those scores are never read.
  SIMT_DEVICE void attend(unsigned turn, const Work& work) {
    const Row* rows = shared_.rows[turn % kWorkSlots] + first_row_;
    const int live_rows = work.tile.rows - first_row_;
    Softmax softmax(parameters_, rows, lane_);
    Out out = {};
#pragma unroll 1
    for (int first = work.first_key();; first += S::kKeys) {
      const bool is_last = work.keys.end - first <= S::kKeys;
      if (__builtin_expect(!softmax.weigh_quickly(scores_, first), 0)) {
        if (is_last) shared_.q_rings[group_].give_back(turn);
        if (live_rows > 0) {
          softmax.score(scores_, first);
          softmax.weigh(scores_, [&](const auto& factors) { scale_rows(out, factors); });
          // The last step is never quick, since it has to change Q.
          softmax.allow_quick_steps(first, work.keys.end - 1);
        }
        if (is_last) take_queries(turn + 1);
      }
      shared_.v_ring.wait_for_contents(step_);
      wait_for_tensor_cores();
      start_values(softmax, out);
      shared_.k_ring.wait_for_contents(++step_);
      start_scores();
      hand_over_tensor_cores();
      wait_products<1>();
      pin(out);
      pin(softmax.weights);
      shared_.v_ring.give_back(step_ - 1);
      if (is_last) break;
      finish_scores();
    }
    if (live_rows > 0)
      store(softmax, out, {rows, live_rows, 0, lane_}, shared_.work[turn % kWorkSlots].split);
    shared_.work_ring.give_back(turn);
  }

  SIMT_DEVICE void store(const Softmax& softmax, const Out& out, WarpPart part, int split) {
    part.lane = unhoistable(part.lane);
    float factors[2];
    softmax.finish(part.live_rows, split, factors);
    if (parameters_.splits.merged) return store_partial(parameters_, part, out, split);
    store_output<Element>(parameters_.call.args, part, out, factors, shared_.staged[first_row_ / 16]);
  }

  SIMT_DEVICE void start_scores() {
    pin(scores_);
    begin_products();
    start_dots<Element, Queries, Keys>(scores_, q_, shared_.k[step_ % S::kStages].descriptor());
    commit_products();
  }

  SIMT_DEVICE void finish_scores() {
    wait_products<0>();
    pin(scores_);
    shared_.k_ring.give_back(step_);
  }

  SIMT_DEVICE void start_values(Softmax& softmax, Out& out) {
    pin(out);
    pin(softmax.weights);
    begin_products();
    start_weighted_sums<Element, Keys>(out, softmax.weights, shared_.v[step_ % S::kStages].descriptor());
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
  typename Softmax::Scores scores_;
  unsigned step_ = 0;  ///< Counts steps over all tiles.
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent
