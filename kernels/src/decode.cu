// The split-KV decode kernel, which is bound by memory bandwidth.
#include <numeric>

#include "../hopper/hopper.hpp"
#include "key_loop.hpp"
#include "refusals.hpp"
#include "splits.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kRows = 16;
constexpr int kWarpsPerBlock = 4;

/// Each warp processes its own tile and split. About eight warps fit in a multiprocessor and each always has
/// a load in flight, which hides memory latency without a pipeline or a reduction across warps. With FP8 a
/// step has twice as many keys, to keep the same number of bytes in flight.
template <class Stored, int kColumns>
using DecodeShape =
    Shape<Stored, kColumns, kColumns, kRows, kRows, /*keys*/ 64 / sizeof(Stored), Limit::memory>;

/// The shape for forced splits of at most 16 keys, where half of the usual step would be padding.
using ShortShape = Shape<Bits16, 64, 64, kRows, kRows, /*keys*/ 16, Limit::memory>;

/// The shape for MLA, in which the four warps of a block share one tile.
using WideShape = Shape<Bits16, kDecodeHeads.qk, kDecodeHeads.v, kRows, kRows, /*keys*/ 32, Limit::memory>;

struct DecodeCall : SplitCall {
  int64_t tiles;
};

/// The tiles of a block differ only in their KV head, so their warps reach the same barriers. The barriers
/// keep them in step, so adjacent heads of a key are read together, which is faster.
template <class S>
int tiles_per_block(const Arguments& args) {
  return std::gcd(args.kv_heads, kWarpsPerBlock / S::kWarpsPerRow);
}

template <class S>
SIMT_KERNEL(kWarpsPerBlock* kWarpSize, 2)
void decode_kernel(SIMT_CONSTANT(DecodeCall) decode, int64_t first_block) {
  const Call& call = decode.call;
  simt::wait_for_previous_kernel();
  simt::let_next_kernel_start();
  const int tile_index = simt::thread_index() / S::kThreads;
  const int thread = simt::thread_index() % S::kThreads;
  const int64_t work =
      (first_block + simt::block_index().x) * (simt::block_size() / S::kThreads) + tile_index;
  const auto split = static_cast<int>(work / decode.tiles);
  const Tile tile = find_tile<kRows>(call, work % decode.tiles);
  if (tile.rows == 0) return;
  const Span keys = decode.splits.cut(keys_of(call, tile), split);
  const auto index_of = [&](const Row& row) { return decode.partial_of(row, split); };
  if (decode.splits.merged && keys.begin == keys.end) {
    if (thread < tile.rows) decode.partials.masses[index_of(row_of(call, tile, thread))] = {-kInfinity, 0};
    return;
  }

  Staging<S>& staging = simt::shared_memory<Staging<S>>()[tile_index];
  WarpRows<S> warp(staging, thread);
  attend(call, tile, keys, thread, staging, warp);
  if (decode.splits.merged) {
    warp.store_partials(decode.partials.masses, decode.partials.values, call.args.v_size,
                        v_descale_of(call.args, tile), index_of);
  } else {
    warp.store(call.args);
  }
}

/// This choice depends on the longest request, so a batch-invariant call always keeps the usual shape.
bool takes_short_shape(const Arguments& args) {
  return args.num_splits > 0 && !args.batch_invariant && ShortShape::fits(args) &&
         args.max_seqlen_k <= int64_t{choose_splits(args, 1).parts} * ShortShape::kKeys;
}

/// The portable kernel reads K and V once for every 16 rows of a KV head, and pads a head above 128 a lot.
/// The rows depend on the longest request, so a batch-invariant call chooses by its head size alone.
std::optional<Status> decode_on_hopper(const Arguments& args) {
  if (greater(args.qk_size, args.v_size) > kPrefillHeads.qk) return hopper::decode_latent(args);
  const int rows = lesser(args.max_seqlen_q, args.total_q) * (args.q_heads / args.kv_heads);
  if (greater(args.qk_size, args.v_size) > 128 || (rows >= kRows && !args.batch_invariant))
    return hopper::decode(args);
  return {};
}

template <class S>
Status launch_decode(const Arguments& args) {
  const Call call = call_of(args, kRows);
  const Splits splits = choose_splits(args, call.tiles() * S::kWarpsPerRow);
  const DecodeCall decode{split_call_of(call, splits), call.tiles()};
  const int tiles = tiles_per_block<S>(args);
  const Blocks blocks{decode.tiles * splits.count / tiles, tiles * S::kThreads, tiles * sizeof(Staging<S>),
                      /*start_early=*/true};
  return merged(decode, launch_blocks(decode_kernel<S>, blocks, args.stream, decode));
}

}  // namespace
}  // namespace detail

Status decode(const Arguments& arguments) {
  using namespace detail;
  if (Status status = check_for_tensor_cores(arguments, kDecodeHeads); !status.ok() || has_no_rows(arguments))
    return status;
  if (Status status = check_workspace(arguments, workspace_size(arguments)); !status.ok()) return status;
  if (std::optional<Status> status = decode_on_hopper(arguments)) return *status;
  if (takes_short_shape(arguments)) return launch_decode<ShortShape>(arguments);
  return with_shape<DecodeShape<Bits16, 64>, DecodeShape<Bits16, 128>, DecodeShape<Bits8, kFp8Heads.qk>,
                    DecodeShape<Bits16, 256>, WideShape>(
      arguments, [&](auto shape) { return launch_decode<decltype(shape)>(arguments); });
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
