// Makes the values that a subject is given, where a stage makes them differ from those that the oracle reads.
#pragma once

#include "harness/attention/logical.hpp"
#include "problem/attention/stages.hpp"

namespace attnfuzz {

/// Turns K and V into codes and scales, and then replaces them with what those stand for. `keys` identify the
/// rows of head 0.
void quantise_cache(const Call& call, std::span<const RowId> keys, LogicalInputs& inputs);
/// Recomputes K and V from their stored rows.
void dequantise_cache(const Call& call, LogicalInputs& inputs);

/// Finds the Q and the new keys that the rotation turns into about the logical ones, and then replaces those
/// with what it really gives.
void turn_back_inputs(const Call& call, LogicalInputs& inputs);
/// The position at which a request's new row is rotated.
using PositionOf = std::function<std::int64_t(std::int64_t request, std::int64_t row)>;
/// Rotates the new rows of Q, or of K, from `from` into `to`. `direction` is 1, or -1 to turn them back.
void rotate_new_rows(const Call& call, Tensor tensor, const PositionOf& position_of, int direction,
                     const DenseTensor& from, DenseTensor& to);

std::vector<float> row_values(const DenseTensor& tensor, std::int64_t token, int head);

}  // namespace attnfuzz
