// The parameters that the forward kernels for sm_90 have in common.
#pragma once

#include "../src/splits.hpp"
#include "../src/tiles.hpp"
#include "device.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// These kernels compute tanh from an exponential, whose error grows with the cap, so they take no larger
/// one.
constexpr float kLargestCap = 256;

inline bool supports_options(const Arguments& args) {
  return !has_descales(args) && args.tree_mask.data == nullptr && args.softcap <= kLargestCap;
}

constexpr Splits kUnsplit{.parts = 1, .granule = 1, .count = 1, .merged = false};

struct Job {
  Call call;
  Splits splits;
  Partials partials;
  float exp_gain;  ///< The cap's tanh is computed from 2^(dot product * exp_gain).

  /// The index of a row's result for one split in `partials`.
  SIMT_DEVICE int64_t partial_of(const Row& row, int split) const {
    return (int64_t{row.token} * call.args.q_heads + row.head) * splits.count + split;
  }
};

inline Job job_of(const Call& call, const Splits& splits) {
  const Arguments& args = call.args;
  return {call, splits, splits.merged ? partials_in_workspace(args, splits) : Partials{},
          static_cast<float>(args.softcap > 0 ? 2 * kLog2E * args.softmax_scale / args.softcap : 0)};
}

/// Launches the merge that a job needs after its kernel, whose launch gave `status`.
inline Status merged(const Job& job, const Status& status) {
  return status.ok() && job.splits.merged ? merge_splits(job.call.args, job.splits, job.partials) : status;
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
