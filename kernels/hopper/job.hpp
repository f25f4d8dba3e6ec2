// The parameters that the forward kernels for sm_90 have in common.
#pragma once

#include "../src/splits.hpp"
#include "device.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// These kernels compute tanh from an exponential, whose error grows with the cap, so they take no larger
/// one.
constexpr float kLargestCap = 256;

inline bool supports_options(const Arguments& args) {
  return !has_descales(args) && args.tree_mask.data == nullptr && args.softcap <= kLargestCap;
}

constexpr Splits kUnsplit{.parts = 1, .granule = 1, .count = 1, .merged = false};

struct Job : SplitCall {
  float exp_gain;  ///< The cap's tanh is computed from 2^(dot product * exp_gain).
};

inline Job job_of(const Call& call, const Splits& splits) {
  const Arguments& args = call.args;
  return {split_call_of(call, splits),
          static_cast<float>(args.softcap > 0 ? 2 * kLog2E * args.softmax_scale / args.softcap : 0)};
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
