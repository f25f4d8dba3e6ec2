// The main loop of the tensor-core kernels.
#pragma once

#include "warp_rows.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

template <class S>
SIMT_DEVICE void describe_rows(const Call& call, const Tile& tile, Span keys, int thread,
                               Staging<S>& staging) {
  static_assert(S::kRows <= S::kThreads);
  if (thread == 0) staging.tile = tile;
  if (thread >= S::kRows) return;
  Row row = row_of(call, tile, thread);
  row.scoring.keys = row.scoring.keys.within(keys);
  staging.rows[thread] = row;
}

/// V loads while K is multiplied and the next K while V is, so each needs one buffer, and the barrier that
/// publishes one also frees the other. With kMayIdle, a warp skips the steps in which its rows see no key.
template <bool kMayIdle, class S>
SIMT_DEVICE void step_through_keys(const Call& call, Span keys, int thread, Staging<S>& staging,
                                   WarpRows<S>& warp) {
  const Arguments& args = call.args;
  const Span seen_by_any = warp.keys_seen_by_any();
  const Span seen_by_all = warp.keys_seen_by_all();
  int turn = 0;
  for (int first = keys.begin; first < keys.end; first += S::kKeys, turn ^= 1) {
    const int next = first + S::kKeys;
    const bool active = !kMayIdle || (first < seen_by_any.end && next > seen_by_any.begin);
    typename WarpRows<S>::Scores scores = {};

    simt::wait_copies();
    simt::sync_block();
    start_loading_keys<S>(staging.addresses[turn].v, args.v_size, thread, staging.v);
    if (next < keys.end) locate_keys(args, staging.tile, next, keys.end, thread, staging.addresses[turn ^ 1]);
    if (active) warp.multiply_keys(scores);

    simt::wait_copies();
    simt::sync_block();
    if (next < keys.end)
      start_loading_keys<S>(staging.addresses[turn ^ 1].k, args.qk_size, thread, staging.k);
    if (active) {
      warp.score(call.scoring, first, first >= seen_by_all.begin && next <= seen_by_all.end, scores);
      warp.softmax(scores);
      warp.accumulate_values(scores);
    }
  }
}

/// Takes the rows of `tile` through `keys`, and leaves the result in `warp`.
template <class S>
SIMT_DEVICE void attend(const Call& call, const Tile& tile, Span keys, int thread, Staging<S>& staging,
                        WarpRows<S>& warp) {
  const bool has_keys = keys.begin < keys.end;
  describe_rows(call, tile, keys, thread, staging);
  if (has_keys) locate_keys(call.args, tile, keys.begin, keys.end, thread, staging.addresses[0]);
  simt::sync_block();
  if (!has_keys) return;
  start_loading_queries(call.args, thread, staging);
  start_loading_keys<S>(staging.addresses[0].k, call.args.qk_size, thread, staging.k);
  // Where every warp has rows, the branches that let one idle would only slow the loop.
  if (S::kThreads > kWarpSize && tile.rows <= S::kRows - S::kWarpRows) {
    step_through_keys<true>(call, keys, thread, staging, warp);
  } else {
    step_through_keys<false>(call, keys, thread, staging, warp);
  }
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
