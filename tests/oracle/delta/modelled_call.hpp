// Runs a model of a kernel on the inputs of a call of the delta rule.
#pragma once

#include <functional>

#include "harness/delta/logical.hpp"
#include "tests/faulty/delta_models.hpp"

namespace attnfuzz::oracle::linear {

/// A fault, as a change to a head's activated inputs.
using HeadEdit = std::function<void(faulty::DeltaHead&)>;
/// A fault, as a change to what the model takes the call to be.
using ProblemEdit = std::function<void(Problem&)>;

using Norm = std::function<void(faulty::FloatRow&)>;

struct KernelModel {
  int chunk_size = 0;  ///< 0 is the recurrent model.
  HeadEdit edit;
  ProblemEdit misread;
  Norm norm;                  ///< If set, it replaces the L2 norm.
  Dtype carry = Dtype::fp32;  ///< The state is rounded to this after each token or chunk.

  delta::Rounding rounding() const {
    if (chunk_size == 0) return {.algorithm = delta::Algorithm::recurrent};
    return {.chunk_sizes = {chunk_size}};
  }
};

/// A packed call with both states, and with sequences of these lengths.
delta::Call call_with(const delta::Model& model, const delta::Values& values,
                      const std::vector<int>& lengths);

/// Returns the call's inputs with the model's results. The call must have no drafts.
delta::LogicalCall modelled(const delta::Call& call, const KernelModel& kernel);

}  // namespace attnfuzz::oracle::linear
