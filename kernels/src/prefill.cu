// The prefill kernel, which is bound by the throughput of the tensor cores.
#include "../hopper/hopper.hpp"
#include "key_loop.hpp"
#include "refusals.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

/// With 32 rows per warp, each K or V fragment is used twice. With 16, shared memory would be the limit.
template <class Stored, int kQkColumns, int kVColumns = kQkColumns>
using PrefillShape =
    Shape<Stored, kQkColumns, kVColumns, /*rows*/ 128, /*rows a warp*/ 32, /*keys*/ 64, Limit::arithmetic>;

/// Two warps share 16 rows, because one has no registers for so many columns. This is far slower.
using LargeHeadShape = Shape<Bits16, kPrefillHeads.qk, kPrefillHeads.v, 16, 16, /*keys*/ 32, Limit::memory>;

template <class Function>
Status with_prefill_shape(const Arguments& args, Function function) {
  return with_shape<PrefillShape<Bits16, 64>, PrefillShape<Bits16, 128>, PrefillShape<Bits8, kFp8Heads.qk>,
                    PrefillShape<Bits16, 192, 128>, LargeHeadShape>(args, function);
}

/// Two blocks share a multiprocessor, so that one's softmax overlaps the other's products.
template <class S>
SIMT_KERNEL(S::kThreads, 2)
void prefill_kernel(SIMT_CONSTANT(Call) call, int64_t first_block) {
  const Tile tile = find_tile<S::kRows>(call, first_block + simt::block_index().x);
  if (tile.rows == 0) return;
  Staging<S>& staging = *simt::shared_memory<Staging<S>>();
  const int thread = simt::thread_index();

  WarpRows<S> warp(staging, thread);
  attend(call, tile, keys_of(call, tile), thread, staging, warp);
  warp.store(call.args);
}

}  // namespace
}  // namespace detail

Status prefill(const Arguments& arguments) {
  using namespace detail;
  if (Status status = check_for_tensor_cores(arguments, kPrefillHeads);
      !status.ok() || has_no_rows(arguments))
    return status;
  if (std::optional<Status> status = hopper::prefill(arguments)) return *status;
  return with_prefill_shape(arguments, [&](auto shape) {
    using S = decltype(shape);
    const Call call = call_of(arguments, S::kRows);
    return launch_blocks(prefill_kernel<S>, {call.tiles(), S::kThreads, sizeof(Staging<S>)}, arguments.stream,
                         call);
  });
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
