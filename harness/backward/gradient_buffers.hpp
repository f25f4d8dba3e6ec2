// Places a backward call in guarded memory, and takes its gradients back.
#pragma once

#include <map>

#include "harness/attention/call_buffers.hpp"
#include "harness/backward/values.hpp"
#include "problem/backward/contract.hpp"

namespace attnfuzz::backward {

/// A subject's gradients, in the oracle's order.
using LogicalGradients = std::map<Output, DenseTensor>;

class GradientBuffers {
 public:
  /// The case must outlive the buffers, and its call must have a log-sum-exp.
  GradientBuffers(Arena& arena, const Contract& contract, const Pass& c);

  const GuardedTensors& tensors() const { return forward_.tensors(); }
  const AttnfuzzCall& arguments() const { return arguments_; }
  AttnfuzzHostIndices host_indices() const { return forward_.host_indices(); }

  /// If `outputs` are empty, the output and the log-sum-exp hold filler.
  void prepare(const LogicalInputs& inputs, const LogicalOutputs& outputs,
               const LogicalUpstream& upstream) const;
  /// After a download.
  LogicalGradients collect() const;

 private:
  const Contract& contract_;
  const Pass& case_;
  attention::CallBuffers forward_;
  AttnfuzzCall arguments_;
};

/// Visits the rows of a gradient that has the axes of `primal`, which is Q, K, V or an output.
RowMap gradient_rows(const Call& call, Tensor primal);
/// The index of a request's row or key on the token axis of such a gradient.
std::int64_t token_index(const Call& call, Tensor primal, std::int64_t request, std::int64_t index);

}  // namespace attnfuzz::backward
