// The backward pass's main kernel on sm_90, and the host code that launches it.
#include "../device.hpp"
#include "../hopper.hpp"
#include "compute.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {
namespace gradients {
namespace {

template <class Element>
SIMT_KERNEL(kThreads, 1)
void backward_kernel(SIMT_CONSTANT(Parameters) call, int64_t first_block) {
  auto& shared = aligned_shared<Shared>();
  const int thread = simt::thread_index();
  if (thread == 0) shared.tile = find_key_tile<kKeys>(call, first_block + simt::block_index().x);
  if (thread == kWarpSize) shared.copied.expect_arrivals(1);
  simt::sync_block();
  const KeyTile& tile = shared.tile;
  if (tile.keys.begin == tile.keys.end) return;

  // Under a causal mask all tiles have the same last rows, so starting there keeps a band's blocks in step.
  const int last = simt::shuffle((divide_up(tile.rows.rows, kRows) - 1) * kRows, 0);
  KeyWarpgroup<Element> warpgroup(call, shared);
  if (last >= 0) {
    start_loading_kv<kThreads>(call.args, tile.rows, tile.keys.begin, tile.seen, thread, shared.k, shared.v);
    const int stage = thread / kWarpgroupSize;
    if (last >= stage * kRows) start_gathering_step(call, shared, last - stage * kRows, stage);
    finish_copies();
    simt::sync_block();
    warpgroup.run(last);
  }
  simt::sync_block();
  warpgroup.store();
}

/// Maps Q or dO by query head and token, if each step's rows make up a box.
Source source_of_rows(const Arguments& args, const Input& tensor, int columns) {
  const int group = args.q_heads / args.kv_heads;
  const int heads = lesser(group, kRows);
  // A bulk copy must not lie wholly past the head.
  if (greater(group, kRows) % heads != 0 || columns <= Rows::kWidth) return {};
  return source_of(tensor.data, columns,
                   {{args.q_heads, tensor.head_stride, heads},
                    {args.total_q, tensor.token_stride, kRows / heads},
                    {1, 0, 1}});
}

}  // namespace
}  // namespace gradients

std::optional<Status> backward_products(const BackwardArguments& arguments) {
  using namespace gradients;
  const Arguments& args = arguments.forward;
  const int head = greater(args.qk_size, args.v_size);
  const bool has_options = args.softcap > 0 || args.alibi_slopes.data != nullptr || args.temperature_len > 0;
  if (arguments.deterministic || has_options || head <= 64 || head > kColumns || !may_run(args)) return {};
  const Parameters call{{backward_call_of(arguments, kRows, /*atomic=*/true), key_grid_of(arguments, kKeys)},
                        source_of_rows(args, args.q, args.qk_size),
                        source_of_rows(args, arguments.dout, args.v_size)};
  return launch_blocks(
      args.dtype == Dtype::fp16 ? backward_kernel<simt::Half> : backward_kernel<simt::BFloat16>,
      {call.key_tiles(), kThreads, sizeof(Shared)}, args.stream, call);
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
