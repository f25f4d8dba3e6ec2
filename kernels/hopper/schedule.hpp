// The warp that chooses a block's tiles, and describes their rows.
#pragma once

#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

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

template <class S>
SIMT_DEVICE void schedule(const Parameters& parameters, Shared<S>& shared, int lane) {
  const Call& call = parameters.call;
  int64_t taken = 0;
  for (unsigned turn = 0;; ++turn) {
    Tile tile{};
    while (tile.rows == 0) {
      const int64_t place = place_in_queue(parameters, taken++, lane);
      if (place >= call.slots * call.args.kv_heads) break;
      tile = find_tile<S::kRows>(call, tile_at(parameters, place));
    }
    // The previous turn's wait_for_room has shown that the slots for turn % 3 are free.
#pragma unroll 1
    for (int i = lane; i < S::kRows; i += kWarpSize) {
      const Row row = row_of(call, tile, i);
      shared.rows[turn % 3][i] = row;
      shared.q_offsets[turn % 3][i] = offset_of(call.args.q, row.token, row.head);
      shared.out_offsets[turn % 3][i] = offset_of(call.args.out, row.token, row.head);
    }
    const Span keys = tile.rows == 0 ? Span{} : keys_of(call, tile);
    shared.work_ring.wait_for_room(turn);
    if (lane == 0) shared.work[turn % 2] = {tile, keys};
    shared.work_ring.filled[turn % 2].arrive();
    if (tile.rows == 0) return;
  }
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
