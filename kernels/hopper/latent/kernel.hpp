// The warpgroups that sum V, and the kernel that gives each warpgroup its role.
#pragma once

#include "loader.hpp"
#include "scorer.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent {

/// `warp` is counted from the first warp that sums V.
template <class Element, class Keys>
SIMT_DEVICE void sum_values(const Job& job, Shared<Keys>& shared, int warp, int lane) {
  const unsigned side = warp / 4;
  const int first_row = warp % 4 * 16;
  const int own_row = first_row + lane / 4;
  const unsigned steps = simt::shuffle(shared.piece.steps(), 0);
  float out[kHalfColumns / 2] = {};
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    const unsigned slot = step % kTailSlots;
    shared.weighed[slot].wait(step / kTailSlots);
    const float rescale[2] = {shared.rescales[slot][own_row], shared.rescales[slot][own_row + 8]};
    if (__any_sync(~0U, rescale[0] != 1 || rescale[1] != 1)) scale_rows(out, rescale);
    // The second half waits for the next step's scores, so that the tensor cores have work during its
    // softmax.
    if (side == 1) shared.scored[(step + 1) % kTailSlots].wait((step + 1) / kTailSlots);
    const uint32_t weights = shared.tails[slot].descriptor();
    const uint32_t values = shared.halves[(2 * step + side) % kHalfSlots].descriptor();
    pin(out);
    begin_products();
    SIMT_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      SIMT_UNROLL
      for (int column = 0; column < kHalfColumns; column += 128) {
        multiply<Element, 128, Over::columns, Over::lines>(out + column / 2, weights + Tail::step(0, key),
                                                           values + Half::step(key, column));
      }
    }
    commit_products();
    wait_products<0>();
    pin(out);
    shared.half_ring.give_back(2 * step + side);
    shared.tail_ring.give_back(step);
  }
  wait_at(kFactorsReady, 3 * kWarpgroupSize);
  const WarpPart part{shared.rows + first_row, shared.piece.tile.rows - first_row,
                      static_cast<int>(side) * kHalfColumns, lane};
  if (job.splits.merged) return store_partial(job, part, out, shared.piece.split);
  store_output<Element>(job.call.args, part, out,
                        {shared.end.factors[own_row], shared.end.factors[own_row + 8]},
                        shared.end.staged[warp]);
}

template <class Element, class Keys>
SIMT_KERNEL(4 * kWarpgroupSize, 1)
void latent_kernel(SIMT_CONSTANT(typename Keys::Parameters) parameters, int64_t first_block) {
  auto& shared = aligned_shared<Shared<Keys>>();
  const int warp = warp_index();
  const int lane = simt::thread_index() % kWarpSize;
  if (simt::thread_index() == kWarpSize) shared.set_up();
  simt::wait_for_previous_kernel();
  simt::let_next_kernel_start();
  if (simt::thread_index() == 0) shared.piece.find(parameters, first_block + simt::block_index().x);
  simt::sync_block();
  if (shared.piece.tile.rows == 0) return;
  if (parameters.splits.merged && shared.piece.steps() == 0) {
    return store_empty_split(parameters, shared.piece.tile, shared.piece.split, simt::thread_index(),
                             simt::block_size());
  }
  if (warp < 4) {
    shrink_to<40>();
    Loader<Keys>(parameters, shared, warp, lane).run();
  } else if (warp < 8) {
    grow_to<152>();
    Scorer<Element, Keys>(parameters, shared, warp - 4, lane).run();
  } else {
    grow_to<160>();
    sum_values<Element>(parameters, shared, warp - 8, lane);
  }
}

/// Whether the heads are too large for the persistent kernel, and V is a part of K.
inline bool is_absorbed(const Arguments& args) {
  const Input& k = args.k;
  const Input& v = args.v;
  return args.qk_size > kHalfColumns && args.v_size <= args.qk_size && v.data == k.data &&
         v.token_stride == k.token_stride && v.page_stride == k.page_stride &&
         (args.kv_heads == 1 || v.head_stride == k.head_stride);
}

template <class Keys>
Status launch(const typename Keys::Parameters& parameters, int64_t blocks) {
  const Arguments& args = parameters.call.args;
  return launch_blocks(
      args.dtype == Dtype::fp16 ? latent_kernel<simt::Half, Keys> : latent_kernel<simt::BFloat16, Keys>,
      {blocks, 4 * kWarpgroupSize, sizeof(Shared<Keys>), /*start_early=*/true}, args.stream, parameters);
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent
