// The tolerance rules that kernels' own tests use.
#pragma once

#include <any>

#include "harness/attention/observed.hpp"
#include "harness/backward/observed.hpp"

namespace attnfuzz::baselines {

/// Whether each rule rejects an output.
struct Rejections {
  bool allclose = false;     ///< An error above a constant plus a share of the exact value.
  bool twice_eager = false;  ///< A largest error above twice eager PyTorch's, or eight times with ALiBi.
};

/// FlashAttention's rule does not cover the log-sum-exp, so both rules check that with `allclose`.
Rejections judge_by_tolerance(const ObservedCall& observed);
/// Each gradient is judged apart from the others. `allclose` has the tolerances of cudnn-frontend's tests.
Rejections judge_by_tolerance(const backward::BackwardCall& observed);

/// The factor on the eager error that FlashAttention's rule allows.
double times_eager(const Call& call);
/// Like torch.max(), this propagates NaN.
void raise_to(double& largest, double error);

}  // namespace attnfuzz::baselines
