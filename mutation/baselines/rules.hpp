// The tolerance rules that kernels' own tests use.
#pragma once

#include "harness/attention/observed.hpp"

namespace attnfuzz::baselines {

/// Whether each rule rejects an output.
struct Rejections {
  bool allclose = false;     ///< An error above 2e-2 plus 1e-2 of the exact value.
  bool twice_eager = false;  ///< A largest error above twice eager PyTorch's, or eight times with ALiBi.
};

/// FlashAttention's rule does not cover the log-sum-exp, so both rules check that with `allclose`.
Rejections judge_by_tolerance(const ObservedCall& observed);

}  // namespace attnfuzz::baselines
