// The split-KV decode kernel, whose limit is the bandwidth of memory.
#include <numeric>

#include "key_loop.hpp"
#include "refusals.hpp"
#include "splits.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kRows = 16;
constexpr int kHeadsPerBlock = 4;

/// Each warp works through a tile and a split of its own. About eight fit in a multiprocessor and each always
/// has a load in flight, which hides the latency of memory with no pipeline to fill and no sum across warps.
template <class Element, int kColumns>
using DecodeShape = Shape<Element, kColumns, /*warps*/ 1, kRows, /*keys*/ 32, Limit::memory>;

struct DecodeCall {
  Call call;
  int64_t tiles;
  Splits splits;
  Partials partials;
};

/// The warps of a block differ only in their KV head, so they reach the same barriers. These keep them in
/// step, and memory is quicker when neighbouring heads of a key are read together.
int warps_per_block(const Arguments& args) { return std::gcd(args.kv_heads, kHeadsPerBlock); }

template <class S>
SIMT_KERNEL(kHeadsPerBlock* kWarpSize, 2)
void decode_kernel(SIMT_CONSTANT(DecodeCall) decode, int64_t first_block) {
  const Call& call = decode.call;
  simt::let_next_kernel_start();
  const int warp_index = simt::thread_index() / kWarpSize;
  const int lane = simt::thread_index() % kWarpSize;
  const int64_t work = (first_block + simt::block_index().x) * (simt::block_size() / kWarpSize) + warp_index;
  const auto split = static_cast<int>(work / decode.tiles);
  const Tile tile = find_tile<kRows>(call, work % decode.tiles);
  if (tile.rows == 0) return;
  Staging<S>& staging = simt::shared_memory<Staging<S>>()[warp_index];

  WarpRows<S> warp(staging, lane);
  attend(call, tile, decode.splits.cut(keys_of(call, tile), split), lane, staging, warp);
  if (decode.splits.merged) {
    warp.store_partials(
        decode.partials.masses, decode.partials.values, call.args.v_size, [&](const Row& row) {
          return (int64_t{row.token} * call.args.q_heads + row.head) * decode.splits.count + split;
        });
  } else {
    warp.store(call.args);
  }
}

}  // namespace
}  // namespace detail

Status decode(const Arguments& arguments) {
  using namespace detail;
  if (Status status = check_for_tensor_cores(arguments); !status.ok() || has_no_rows(arguments))
    return status;
  if (Status status = check_workspace(arguments, workspace_size(arguments)); !status.ok()) return status;

  const Call call = call_of(arguments, kRows);
  const Splits splits = choose_splits(arguments, call.tiles());
  const DecodeCall decode{call, call.tiles(), splits,
                          splits.merged ? partials_in_workspace(arguments, splits) : Partials{}};
  Status status = with_shape<DecodeShape>(arguments, [&](auto shape) {
    using S = decltype(shape);
    const int warps = warps_per_block(arguments);
    const Blocks blocks{decode.tiles * splits.count / warps, warps * kWarpSize, warps * sizeof(Staging<S>)};
    return launch_blocks(decode_kernel<S>, blocks, arguments.stream, decode);
  });
  if (!status.ok() || !splits.merged) return status;
  return merge_splits(arguments, splits, decode.partials);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
