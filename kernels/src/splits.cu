#include "splits.hpp"

#include "refusals.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kMaxForcedParts = 1024;
constexpr int kMaxChosenParts = 256;
/// This many warps saturate an H100's memory, and can all be resident at once. It is a constant instead of a
/// device query, so that every GPU and the CPU back end choose the same splits.
constexpr int64_t kWarpsWanted = 1024;
/// Splits aim to be at most this long, so that no warp keeps working while the rest of the GPU is idle.
constexpr int kLongSplit = 4096;
/// When the kernel chooses the splits, this limits the workspace to 33 MiB for each 128 columns of V.
constexpr int64_t kMaxChosenPartials = 65536;
/// A split's fixed overhead is about the cost of this many keys.
constexpr int kFineGranule = 64;
constexpr int kCoarseGranule = 512;
/// The keys in one step of a kernel whose whole block works on one split.
constexpr int kBlockGranule = 128;
/// Starting and finishing a split costs such a block about as much as this many keys, and so does a merge.
constexpr int kBlockOverhead = 384;
constexpr int kInvariantParts = 64;

int64_t rows_of(const Arguments& args) {
  return clamped<int64_t>(int64_t{args.total_q} * args.q_heads, 0, kMaxRows);
}

std::size_t bytes_of_one_partial(const Arguments& args) {
  return clamped(args.v_size, 0, kMaxVSize) * sizeof(float) + sizeof(Mass);
}

Splits splits_of(const Arguments& args, int parts, int granule) {
  const int count =
      static_cast<int>(clamped<int64_t>(divide_up<int64_t>(args.max_seqlen_k, granule), 1, parts));
  // `count` depends on the longest request, so a batch-invariant call must not use it to decide on merging.
  return {parts, granule, count, (args.batch_invariant ? parts : count) > 1};
}

bool chooses_freely(const Arguments& args) { return args.num_splits <= 0 && !args.batch_invariant; }

/// Returns the splits of a call that fixes them, or else the most that the kernel could choose.
Splits most_splits(const Arguments& args) {
  if (args.num_splits > 0) return splits_of(args, lesser(args.num_splits, kMaxForcedParts), 1);
  if (args.batch_invariant) return splits_of(args, kInvariantParts, kCoarseGranule);
  return splits_of(args, kMaxChosenParts, kFineGranule);
}

int affordable_parts(const Arguments& args) {
  return static_cast<int>(
      clamped<int64_t>(kMaxChosenPartials / args.total_q / args.q_heads, 1, kMaxChosenParts));
}

}  // namespace

Splits choose_splits(const Arguments& args, int64_t tiles) {
  if (!chooses_freely(args)) return most_splits(args);
  const int64_t to_fill = kWarpsWanted / tiles;
  const int64_t to_balance = divide_up(args.max_seqlen_k, kLongSplit);
  const auto parts =
      static_cast<int>(clamped<int64_t>(greater(to_fill, to_balance), 1, affordable_parts(args)));
  // Once the GPU is full, short requests gain nothing from having as many splits as the longest one.
  return splits_of(args, parts, to_fill >= to_balance ? kFineGranule : kCoarseGranule);
}

Splits choose_splits_for_blocks(const Arguments& args, int64_t tiles, int multiprocessors) {
  if (!chooses_freely(args)) return most_splits(args);
  const auto cost = [&](int parts) {
    const auto waves = divide_up<int64_t>(tiles * parts, multiprocessors);
    return waves * (divide_up(args.max_seqlen_k, parts) + kBlockOverhead) + (parts > 1 ? kBlockOverhead : 0);
  };
  const int most = affordable_parts(args);
  int best = clamped(divide_up(args.max_seqlen_k, kLongSplit), 1, most);
  for (int parts = best + 1; parts <= most; ++parts) best = cost(parts) < cost(best) ? parts : best;
  return splits_of(args, best, tiles > multiprocessors / 2 ? kCoarseGranule : kBlockGranule);
}

SplitCall split_call_of(const Call& call, const Splits& splits) {
  if (!splits.merged) return {call, splits, {}};
  const Arguments& args = call.args;
  auto* values = static_cast<float*>(args.workspace);
  auto* masses = reinterpret_cast<Mass*>(values + rows_of(args) * splits.count * args.v_size);
  return {call, splits, {values, masses}};
}

std::size_t bytes_of_partials(const Arguments& args, const Splits& splits) {
  return rows_of(args) * splits.count * bytes_of_one_partial(args);
}

}  // namespace detail

std::size_t workspace_size(const Arguments& arguments) {
  using namespace detail;
  const Splits splits = most_splits(arguments);
  if (!splits.merged) return 0;
  int64_t partials = rows_of(arguments) * splits.count;
  if (chooses_freely(arguments)) partials = lesser(partials, kMaxChosenPartials);
  return partials * bytes_of_one_partial(arguments);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
