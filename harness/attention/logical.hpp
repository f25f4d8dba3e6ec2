// A call's tensors in logical order, with no pages or strides. This is what the oracle reads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "harness/memory/dense_tensor.hpp"
#include "harness/own_scores.hpp"
#include "oracle/attention/inputs.hpp"
#include "oracle/attention/judge.hpp"
#include "problem/attention/call.hpp"
#include "problem/attention/shapes.hpp"

namespace attnfuzz {

/// What the subject is given in place of the logical tensors. Each member is empty unless a stage needs it.
struct StoredInputs {
  DenseTensor q;      ///< Before its rotation.
  DenseTensor k_new;  ///< Before their rotation or quantisation. They have a row for every key.
  DenseTensor v_new;
  std::vector<std::byte> k;  ///< The rows of a scaled cache as [token, head], each in the plain order.
  std::vector<std::byte> v;
};

struct LogicalInputs {
  DenseTensor q;
  DenseTensor k;
  DenseTensor v;
  /// The mask as an additive one: [request and row, head, key], with one entry along each broadcast axis.
  DenseTensor bias;
  StoredInputs stored;
  /// If the descales of Q, K and V differ by request, these hold them for one request after another.
  std::array<std::vector<float>, kDescales.size()> descales;
};

struct LogicalOutputs {
  DenseTensor out;
  DenseTensor lse;          ///< It has one column, or is empty if the call has no log-sum-exp.
  DenseTensor lse_of_keys;  ///< It takes the place of `lse` if that leaves out the call's sinks.
  DenseTensor max_logits;
};

/// Returns Q, K or V as make_inputs would, or nothing. `tokens` identify the rows of head 0.
using Generator = std::optional<DenseTensor> (*)(const Call& call, Tensor tensor,
                                                 std::span<const RowId> tokens);

/// The number of heads and the head size of Q, K or V.
std::pair<int, int> row_shape(const Call& call, Tensor tensor);

/// Generates the call's values, rounded to its type and clamped to that type's range. `for_large` gets the
/// first try at each tensor of a million elements or more.
LogicalInputs make_inputs(const Call& call, Generator for_large = nullptr);
/// Fills in LogicalInputs::descales.
void spread_descales(const Call& call, LogicalInputs& inputs);
/// Returns inputs whose K and V can be changed. A plain copy would share those that are on the GPU.
LogicalInputs with_copied_keys(LogicalInputs inputs);

/// One request's [row, head, key] of LogicalInputs::bias. The call must have a mask, and `extents` are its
/// own.
TensorView bias_of(const Call& call, const Extents& extents, const DenseTensor& bias, std::int64_t request);

// These return one view per request. The views point into the arguments.
std::vector<oracle::RequestInputs> views_of(const Call& call, const LogicalInputs& inputs);
std::vector<oracle::RequestOutputs> views_of(const Call& call, const LogicalOutputs& outputs);

/// Returns the call that the oracle must judge, and replaces the bias of its inputs.
Call with_own_scores(Call call, const OwnScoresFor& own_scores, LogicalInputs& inputs);

}  // namespace attnfuzz
