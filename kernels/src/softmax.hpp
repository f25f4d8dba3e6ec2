// The parts of a running softmax that all kernels share.
#pragma once

#include "scores.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// The value to subtract from a row's scores. It is 0 while all are masked, since -inf minus -inf is NaN.
SIMT_DEVICE float shift_for(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

/// The sum of exp(score) over some keys, as sum * exp(top).
struct alignas(8) Mass {
  float top;  ///< In base e. It is -inf if there are no keys.
  float sum;

  /// This tests `sum`, because the maximum ignores NaN, and a row of NaN scores must not look empty.
  SIMT_DEVICE bool empty() const { return sum == 0; }
};

SIMT_DEVICE Mass mass_of(float maximum_score, float sum) { return {maximum_score * kLn2, sum}; }

struct Normalizer {
  float factor;  ///< Multiplies a weighted sum of V to give the output.
  float lse;
};

SIMT_DEVICE float sink_of(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] : -kInfinity;
}

/// Finishes a row's softmax. The sink is added here, so that it counts once however the keys were split.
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
