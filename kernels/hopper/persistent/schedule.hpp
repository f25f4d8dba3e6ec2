// The warp that chooses a block's tiles.
#pragma once

#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent {

/// The queue position of a block's n-th tile. The fixed schedule zigzags, since the longest tiles come first.
SIMT_DEVICE int64_t place_in_queue(const Parameters& parameters, int64_t n, int lane) {
  const int64_t blocks = simt::grid_size().x;
  const int64_t block = simt::block_index().x;
  if (n == 0 || parameters.taken == nullptr) return n * blocks + (n % 2 == 0 ? block : blocks - 1 - block);
  return blocks + simt::shuffle(lane == 0 ? static_cast<int64_t>(atomicAdd(parameters.taken, 1ULL)) : 0, 0);
}

/// Maps a queue position to a tile. It interleaves the tiles of as many KV heads as fit in L2 together. Only
/// the first such group may be smaller, so that the queue ends with many short tiles.
SIMT_DEVICE int64_t tile_at(const Parameters& parameters, int64_t place) {
  const Call& call = parameters.call;
  if (call.slots_per_request == 0) return place;
  const int kv_heads = call.args.kv_heads;
  const int64_t heads = int64_t{call.args.batch} * kv_heads;
  const int64_t later = heads - 1 - place / call.slots_per_request;
  const int64_t end = heads - later / parameters.heads_together * parameters.heads_together;
  const auto begin = greater<int64_t>(end - parameters.heads_together, 0);
  const int64_t within = place - begin * call.slots_per_request;
  const int64_t head = begin + within % (end - begin);
  return (head / kv_heads * call.slots_per_request + within / (end - begin)) * kv_heads + head % kv_heads;
}

/// Returns the block's next piece of work, and counts the places that it tries in `taken`. The queue has the
/// first splits of all tiles, then their second splits, and so on.
template <class S>
SIMT_DEVICE Work next_work(const Parameters& parameters, int64_t& taken, int lane) {
  const Call& call = parameters.call;
  const int64_t tiles = call.slots * call.args.kv_heads;
  for (;;) {
    const int64_t place = place_in_queue(parameters, taken++, lane);
    if (place >= tiles * parameters.splits.count) return {};
    const int split = parameters.splits.merged ? static_cast<int>(place / tiles) : 0;
    const Tile tile = find_tile<S::kRows>(call, tile_at(parameters, place - split * tiles));
    if (tile.rows == 0) continue;
    const Span all = keys_of(call, tile);
    if (!parameters.splits.merged) return {tile, all, 0};
    const Span keys = parameters.splits.cut(all, split);
    if (keys.begin < keys.end) return {tile, keys, split};
    store_empty_split(parameters, tile, split, lane, kWarpSize);
  }
}

/// No other warp touches global memory before it has work, so only this one waits for the previous kernel.
template <class S>
SIMT_DEVICE void schedule(const Parameters& parameters, Shared<S>& shared, int lane) {
  simt::wait_for_previous_kernel();
  simt::let_next_kernel_start();
  int64_t taken = 0;
  unsigned long_tiles = 0;
  for (unsigned turn = 0;; ++turn) {
    const Work work = next_work<S>(parameters, taken, lane);
    shared.work_ring.wait_for_room(turn);
    if (lane == 0) shared.work[turn % kWorkSlots] = work;
    shared.work_ring.filled[turn % kWorkSlots].arrive();
    if (work.tile.rows == 0) return;
    if (work.keys.end - work.first_key() > kLeadSteps * S::kKeys) shared.nearly_loaded.wait(long_tiles++);
  }
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent
