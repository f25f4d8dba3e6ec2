// The split-KV decode kernel, whose limit is the bandwidth of memory.
#include "key_loop.hpp"
#include "refusals.hpp"
#include "splits.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kRows = 16;

/// A block is a single warp. About ten fit in a multiprocessor and each always has a load in flight, which
/// hides the latency of memory with no pipeline to fill and no sum across warps.
template <class Element, int kColumns>
using DecodeShape = Shape<Element, kColumns, /*warps*/ 1, kRows, /*keys*/ 32, simt::Reuse::none>;

struct DecodeCall {
  Call call;
  int64_t tiles;
  Splits splits;
  Partials partials;
};

template <class S>
SIMT_KERNEL(S::kThreads, 8)
void decode_kernel(SIMT_CONSTANT(DecodeCall) decode, int64_t first_block) {
  const Call& call = decode.call;
  const int64_t block = first_block + simt::block_index().x;
  const auto split = static_cast<int>(block / decode.tiles);
  const Tile tile = find_tile<kRows>(call, block % decode.tiles);
  if (tile.rows == 0) return;
  Staging<S>& staging = *simt::shared_memory<Staging<S>>();
  const int thread = simt::thread_index();

  WarpRows<S> warp(staging, thread);
  attend(call, tile, decode.splits.cut(keys_of(call, tile), split), thread, staging, warp);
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
    return launch_blocks(decode_kernel<S>, {decode.tiles * splits.count, S::kThreads, sizeof(Staging<S>)},
                         arguments.stream, decode);
  });
  if (!status.ok() || !splits.merged) return status;
  return merge_splits(arguments, splits, decode.partials);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
