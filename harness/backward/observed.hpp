// A backward call with its tensors in logical order, as the oracle and the search for a cause read it.
#pragma once

#include <any>

#include "harness/backward/gradient_buffers.hpp"
#include "oracle/backward/judge.hpp"

namespace attnfuzz::backward {

struct BackwardCall {
  Pass c;
  Semantics semantics;
  LogicalInputs inputs;
  LogicalUpstream upstream;
  LogicalGradients gradients;
  std::any forward;  ///< What the forward pass offered, if it ran.
};

/// Holds the views that the oracle's problem points to. The call must outlive it.
class ProblemViews {
 public:
  explicit ProblemViews(const BackwardCall& call);
  ProblemViews(const ProblemViews&) = delete;
  ProblemViews& operator=(const ProblemViews&) = delete;

  const oracle::backward::Problem& problem() const { return problem_; }

 private:
  std::vector<oracle::RequestInputs> requests_;
  std::vector<oracle::backward::Upstream> upstream_;
  oracle::backward::Problem problem_;
};

oracle::backward::Results results_of(const LogicalGradients& gradients);

}  // namespace attnfuzz::backward
