#pragma once

#include <vector>

#include "oracle/attention/gpu/machine.hpp"

namespace attnfuzz::oracle::gpu {

/// Copies of a problem's tensors, and of outputs, in a machine's memory. Memory that several views share is
/// copied once. The problem must outlive this.
class Resident {
 public:
  Resident(Machine& machine, const Problem& problem, std::span<const RequestOutputs> outputs = {});

  Problem problem() const { return {problem_.semantics, requests_, problem_.rows}; }
  std::span<const RequestOutputs> outputs() const { return outputs_; }

 private:
  const Problem& problem_;
  std::vector<RequestInputs> requests_;
  std::vector<RequestOutputs> outputs_;
  std::vector<Memory> held_;
};

}  // namespace attnfuzz::oracle::gpu
