// How the decode kernel divides keys into splits, and where it stores their partial results for the merge.
#pragma once

#include "softmax.hpp"
#include "tiles.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// A tile's keys are divided into `parts` equal splits, each rounded up to a multiple of `granule`. The
/// division uses the length that the device reads, so a graph can be replayed with different lengths.
struct Splits {
  int parts;
  int granule;
  int count;    ///< The number launched, which is the most splits that can hold a key.
  bool merged;  ///< If false, there is a single split, which writes the output itself.

  SIMT_DEVICE Span cut(Span keys, int split) const {
    const int64_t length = keys.end - keys.begin;
    const int64_t each = int64_t{divide_up(divide_up(keys.end - keys.begin, parts), granule)} * granule;
    return {keys.begin + static_cast<int>(lesser(split * each, length)),
            keys.begin + static_cast<int>(lesser((split + 1) * each, length))};
  }
};

/// `tiles` is the number of warps that each split takes.
Splits choose_splits(const Arguments& args, int64_t tiles);

/// Chooses the splits for a kernel that gives each split of a tile a whole multiprocessor.
Splits choose_splits_for_blocks(const Arguments& args, int64_t tiles, int multiprocessors);

/// The workspace. Every split writes its mass, so the merge never reads the workspace's earlier contents.
struct Partials {
  float* values;  ///< [total_q, q_heads, splits, v_size]: weighted sums of V, unwritten for an empty split.
  Mass* masses;   ///< [total_q, q_heads, splits]
};

std::size_t bytes_of_partials(const Arguments& args, const Splits& splits);

/// The parameters of any kernel that splits keys. `partials` is null unless the splits are merged.
struct SplitCall {
  Call call;
  Splits splits;
  Partials partials;

  /// The index of a row's result for one split in `partials`.
  SIMT_DEVICE int64_t partial_of(const Row& row, int split) const {
    return (int64_t{row.token} * call.args.q_heads + row.head) * splits.count + split;
  }
};

SplitCall split_call_of(const Call& call, const Splits& splits);

/// Launches the kernel that merges the partial results into the output.
Status merge_splits(const Arguments& args, const Splits& splits, const Partials& partials);

/// Launches the merge that a call needs after its kernel, whose launch gave `status`.
inline Status merged(const SplitCall& split, const Status& status) {
  if (!status.ok() || !split.splits.merged) return status;
  return merge_splits(split.call.args, split.splits, split.partials);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
