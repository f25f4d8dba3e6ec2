// The copies of a step's rows. A whole warpgroup calls each of these.
#pragma once

#include "../../backward/operands.hpp"
#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::gradients {

/// Starts to copy the terms of the rows from `first` on.
SIMT_DEVICE void start_loading_terms(const KeyCall& call, Shared& shared, int first, int stage) {
  const int thread = unhoistable(simt::thread_index()) % kWarpgroupSize;
  const Tile& tile = shared.tile.rows;
  const int row = thread % kRows;
  const bool is_live = first + row < tile.rows;
  const RowTerms& source = call.terms[workspace_row(call, tile, first + row)];
  Terms& target = shared.terms[stage];
  if (thread < kRows) {
    copy_word(&target.shift.at(row), &source.shift, is_live);
    copy_word(&target.delta.at(row), &source.delta, is_live);
  } else {
    copy_word(&target.begin.at(row), &source.scoring.keys.begin, is_live);
    copy_word(&target.end.at(row), &source.scoring.keys.end, is_live);
  }
}

SIMT_DEVICE void start_gathering_step(const KeyCall& call, Shared& shared, int first, int stage) {
  const int thread = unhoistable(simt::thread_index()) % kWarpgroupSize;
  start_loading_q_and_dout<kWarpgroupSize>(call, shared.tile.rows, first, thread, shared.q[stage],
                                           shared.dout[stage]);
  start_loading_terms(call, shared, first, stage);
}

/// Loads a whole step with bulk copies. Unlike cp.async, they do not queue behind the atomic additions.
SIMT_DEVICE void start_copying_step(const Parameters& call, Shared& shared, int first, int stage) {
  start_loading_terms(call, shared, first, stage);
  if (simt::thread_index() % kWarpgroupSize != 0) return;
  const Tile& tile = shared.tile.rows;
  const int row = tile.first_row + first;
  const auto token = static_cast<int>(call.by_group.quotient(row));
  BoxCorner corner{0, {(tile.kv_head - token) * call.group + row, tile.first_token + token, 0}};
  for (; corner.column < kColumns; corner.column += Rows::kWidth) {
    copy_box(shared.q[stage].at(0, corner.column), call.q_source.map, corner, cache_policy(false),
             shared.copied);
    copy_box(shared.dout[stage].at(0, corner.column), call.dout_source.map, corner, cache_policy(false),
             shared.copied);
  }
  shared.copied.arrive_announcing(2 * sizeof(Rows));
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::gradients
