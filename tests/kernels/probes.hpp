// Kernels that each apply a few primitives, built for both back ends.
#pragma once

#include "attnfuzz/simt.hpp"
#include "back_end.hpp"

namespace attnfuzz::kernels::testing::inline SIMT_BACK_END {

template <class T>
SIMT_KERNEL(simt::kWarpSize, 1)
void mma_kernel(MmaLane* lanes) {
  MmaLane& slot = lanes[simt::block_index().x * simt::kWarpSize + simt::thread_index()];
  MmaLane lane = slot;
  simt::mma<T>(lane.c, lane.a, lane.b);
  slot = lane;
}

template <class T>
SIMT_KERNEL(simt::kWarpSize, 1)
void moves_kernel(const T* matrix, MovesLane* lanes) {
  T* shared = simt::shared_memory<T>();
  const int lane = simt::thread_index();
  simt::copy_async(shared + 8 * std::ptrdiff_t{lane}, matrix + 8 * std::ptrdiff_t{lane});
  simt::commit_copies();
  simt::wait_copies();
  simt::sync_warp();
  MovesLane result{};
  const int row = lane % 16 * 16 + lane / 16 * 8;
  simt::load_matrices(result.straight, [&](int) { return shared + row; });
  simt::load_matrices_transposed(result.transposed, [&](int) { return shared + row; });
  result.from_lane_5 = simt::shuffle(lane, 5);
  result.from_xor_3 = simt::shuffle_xor(lane, 3);
  lanes[lane] = result;
}

template <class Item>
SIMT_KERNEL(simt::kWarpSize, 1)
void conversions_kernel(Item* items) {
  Item& item = items[simt::block_index().x * simt::kWarpSize + simt::thread_index()];
  item.fp16_pair = simt::pack<simt::Half>(item.input, -item.input);
  item.bf16_pair = simt::pack<simt::BFloat16>(item.input, -item.input);
  item.through_fp16 = simt::to_float(simt::from_float<simt::Half>(item.input));
  item.through_bf16 = simt::to_float(simt::from_float<simt::BFloat16>(item.input));
  item.power_of_two = simt::fast_exp2(item.input);
}

/// All of a BackEnd but its handling of memory and graphs.
inline BackEnd back_end_with_kernels() {
  BackEnd back_end{plain, prefill,        decode,   workspace_size,
                   merge, plain_backward, backward, backward_workspace_size};
  back_end.probe_mma = [](MmaLane* lanes, int warps, bool bf16) {
    return simt::launch(bf16 ? mma_kernel<simt::BFloat16> : mma_kernel<simt::Half>, {{warps}}, lanes);
  };
  back_end.probe_moves = [](const std::uint16_t* matrix, MovesLane* lanes) {
    return simt::launch(moves_kernel<std::uint16_t>, {{1}, simt::kWarpSize, 512}, matrix, lanes);
  };
  back_end.probe_conversions = [](Conversion* conversions, int warps) {
    return simt::launch(conversions_kernel<Conversion>, {{warps}}, conversions);
  };
  return back_end;
}

}  // namespace attnfuzz::kernels::testing::inline SIMT_BACK_END
