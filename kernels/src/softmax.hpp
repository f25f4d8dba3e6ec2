// The parts of a running softmax that all kernels share.
#pragma once

#include "scores.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// What to subtract from a row's scores. While all are masked it is 0, since -inf less -inf would be NaN.
SIMT_DEVICE float shift_for(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

/// The sum of exp(score) over some keys, as sum * exp(top).
struct alignas(8) Mass {
  float top;  ///< In natural units, and -inf for no keys.
  float sum;

  /// Not judged by `top`: a maximum passes over NaN, and a row of them must not pass for an empty one.
  SIMT_DEVICE bool empty() const { return sum == 0; }
};

SIMT_DEVICE Mass mass_of(float maximum_score, float sum) { return {maximum_score * kLn2, sum}; }

struct Normalizer {
  float factor;  ///< From a weighted sum of V to the output.
  float lse;
};

SIMT_DEVICE float sink_of(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] : -kInfinity;
}

/// Ends a row's softmax. The sink joins here, so it counts once however the keys were split.
SIMT_DEVICE Normalizer normalize(Mass keys, float sink) {
  if (sink == -kInfinity) {
    if (keys.empty()) return {0, -kInfinity};
    return {1 / keys.sum, keys.top + logf(keys.sum)};
  }
  const float ratio = expf(-fabsf(keys.top - sink));
  const bool sink_leads = sink > keys.top;
  const float total = sink_leads ? keys.sum * ratio + 1 : keys.sum + ratio;
  return {(sink_leads ? ratio : 1) / total, fmaxf(keys.top, sink) + logf(total)};
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
