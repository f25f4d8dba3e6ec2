// An attention call with the gradients that flow into it, and a model of a correct backward kernel.
#pragma once

#include "oracle/backward/judge.hpp"
#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

struct TrainingCall {
  /// Gives every request a normal dO, and with `with_dlse` a gradient of the log-sum-exp too.
  TrainingCall(Call forward, Random& random, bool with_dlse);

  Call call;
  std::vector<Tensor> dout;
  std::vector<Tensor> dlse;
  std::optional<backward::MaskSums> dmask;

  /// Passes `use` the problem, which points into this call.
  auto with_problem(const auto& use) const {
    const std::vector<RequestInputs> inputs = call.inputs();
    std::vector<backward::Upstream> upstream;
    upstream.reserve(dout.size());
    for (std::size_t r = 0; r < dout.size(); ++r) upstream.push_back({dout[r].view(), dlse[r].view()});
    return use(backward::Problem{call.semantics, inputs, upstream, dmask});
  }
  backward::Gradients gradients(const Method& method = {}) const {
    return with_problem(
        [&](const backward::Problem& problem) { return backward::gradients_of(problem, method); });
  }
};

/// The choices in which correct backward kernels differ.
struct BackwardModel {
  enum class Rounds { nothing, weight, dp };
  Rounds rounds = Rounds::nothing;  ///< What is rounded to the input type before dS is made.
  bool scales_first = false;        ///< dS is multiplied by the scale before it is rounded.
  bool sums_dp = false;             ///< δ is the sum of P·dP, and not of dO·O.

  /// Computes in fp32 from the output and the log-sum-exp in the call, which has one request and one KV head.
  /// It takes the steps scaled_q and narrow_partials if the call declares them.
  std::map<Output, Tensor> run(const TrainingCall& training) const;
};

}  // namespace attnfuzz::oracle::test
