// The main loop of the tensor-core kernels.
#pragma once

#include "warp_rows.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

template <class S>
SIMT_DEVICE void describe_rows(const Call& call, const Tile& tile, Span keys, int thread,
                               Staging<S>& staging) {
  static_assert(S::kRows <= S::kThreads);
  if (thread == 0) {
    staging.tile = tile;
    staging.tanh_gain = tanh_gain_of(call, tile);
  }
  if (thread >= S::kRows) return;
  Row row = row_of(call, tile, thread, qk_descale_of(call.args, tile));
  row.scoring.keys = row.scoring.keys.within(keys);
  staging.rows[thread] = row;
}

/// V loads while K is multiplied, and the next K loads while V is multiplied. Each thus needs one buffer, and
/// the barrier that publishes one also frees the other. A warp skips the steps in which its rows see no key.
/// kLean compiles out that test and the tree mask.
template <class Element, bool kLean, class S>
SIMT_STAGE void step_through_keys(const Call& call, Span keys, int thread, Staging<S>& staging,
                                  WarpRows<S>& warp) {
  static_assert(!S::kHurried || S::kThreads == kWarpSize);
  const Arguments& args = call.args;
  constexpr bool kMayIdle = !kLean && S::kRows > S::kWarpRows;
  const Span seen_by_any = warp.keys_seen_by_any();
  const Span seen_by_all = warp.keys_seen_by_all();
  int turn = 0;
  for (int first = keys.begin; first < keys.end; first += S::kKeys, turn ^= 1) {
    const int next = first + S::kKeys;
    const bool active = !kMayIdle || (first < seen_by_any.end && next > seen_by_any.begin);
    typename WarpRows<S>::Scores scores = {};

    simt::wait_copies();
    S::kHurried ? simt::sync_warp() : simt::sync_block();
    start_loading_keys<S>(staging.addresses[turn].v, args.v_size, thread, staging.v);
    KeyFinder<S> finder(thread);
    if (next < keys.end) finder.look_up(args, staging.tile, next, keys.end);
    if (!S::kHurried && next < keys.end) finder.publish(args, staging.tile, staging.addresses[turn ^ 1]);
    if (active) warp.template multiply_keys<Element>(call, scores);
    if (S::kHurried && next < keys.end) finder.publish(args, staging.tile, staging.addresses[turn ^ 1]);

    simt::wait_copies();
    S::kHurried ? simt::sync_warp() : simt::sync_block();
    if (next < keys.end)
      start_loading_keys<S>(staging.addresses[turn ^ 1].k, args.qk_size, thread, staging.k);
    if (active) {
      if constexpr (S::kWide) warp.join_dots(scores);
      warp.score(call.scoring, first, first >= seen_by_all.begin && next <= seen_by_all.end, scores);
      if (!kLean && args.tree_mask.data != nullptr) warp.mask_by_tree(args.tree_mask, first, scores);
      warp.softmax(scores);
      warp.template accumulate_values<Element>(call, scores);
    }
  }
}

/// Dispatches on Q's type here, so that only the main loop is compiled twice.
template <bool kLean, class S>
SIMT_DEVICE void run_loop(const Call& call, Span keys, int thread, Staging<S>& staging, WarpRows<S>& warp) {
  if (call.args.dtype == Dtype::fp16) {
    step_through_keys<simt::Half, kLean>(call, keys, thread, staging, warp);
  } else {
    step_through_keys<simt::BFloat16, kLean>(call, keys, thread, staging, warp);
  }
}

/// Computes attention for the rows of `tile` over `keys`, and leaves the result in the registers of `warp`.
template <class S>
SIMT_DEVICE void attend(const Call& call, const Tile& tile, Span keys, int thread, Staging<S>& staging,
                        WarpRows<S>& warp) {
  const bool has_keys = keys.begin < keys.end;
  describe_rows(call, tile, keys, thread, staging);
  if (has_keys) locate_keys(call.args, tile, keys.begin, keys.end, thread, staging.addresses[0]);
  simt::sync_block();
  if (!has_keys) return;
  if constexpr (!S::kFp8) start_loading_queries(call.args, thread, staging);
  start_loading_keys<S>(staging.addresses[0].k, call.args.qk_size, thread, staging.k);
  if constexpr (S::kFp8) load_queries_for_fp8(call.args, thread, staging);
  if constexpr (S::kHasLeanLoop) {
    if (tile.rows > S::kRows - S::kWarpRows && call.args.tree_mask.data == nullptr)
      return run_loop<true>(call, keys, thread, staging, warp);
  }
  run_loop<false>(call, keys, thread, staging, warp);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
