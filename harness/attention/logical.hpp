// A call's tensors in their logical order, with no pages or strides: what the oracle reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "harness/memory/dense_tensor.hpp"
#include "oracle/attention/inputs.hpp"
#include "oracle/attention/judge.hpp"
#include "problem/attention/call.hpp"
#include "problem/attention/shapes.hpp"

namespace attnfuzz {

struct LogicalInputs {
  DenseTensor q;
  DenseTensor k;
  DenseTensor v;
  /// The mask as an additive one: [request and row, head, key], with one entry along each broadcast axis.
  DenseTensor bias;
};

struct LogicalOutputs {
  DenseTensor out;
  DenseTensor lse;  ///< One column; empty if the call has none.
};

/// Fills Q, K or V as make_inputs would, or says that it has not. `tokens` are those of head 0.
using Generator = bool (*)(const Call& call, Tensor tensor, std::span<const RowId> tokens,
                           DenseTensor& target);

/// The call's values, rounded to its type, and cut to the largest that the type holds. `for_large` is offered
/// the tensors of a million elements or more.
LogicalInputs make_inputs(const Call& call, Generator for_large = nullptr);

/// One request's [row, head, key] of LogicalInputs::bias. The call must have a mask, and `extents` are its
/// own.
TensorView bias_of(const Call& call, const Extents& extents, const DenseTensor& bias, std::int64_t request);

// One entry per request. They point into the arguments.
std::vector<oracle::RequestInputs> views_of(const Call& call, const LogicalInputs& inputs);
std::vector<oracle::RequestOutputs> views_of(const Call& call, const LogicalOutputs& outputs);

}  // namespace attnfuzz
