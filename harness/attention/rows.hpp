// Where each row of a call's tensors lies in its buffer.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "harness/device/device.hpp"
#include "problem/attention/shapes.hpp"

namespace attnfuzz {

enum class RowRole {
  used,
  padding,    ///< Past a request's rows in a dense tensor, or past the call's in a graph. Not for K and V.
  to_append,  ///< A slot of K or V that the subject is to fill.
};

/// The columns of one head of one token.
struct Row {
  RowRole role = RowRole::used;
  std::int64_t request = 0;
  std::int64_t index = 0;  ///< Among the request's rows or keys.
  std::int64_t token = 0;  ///< Its place in logical order; for a new key or value, among all keys.
  int head = 0;
  std::int64_t offset = 0;  ///< Of its first element in the buffer.
};

void for_each_row(const Call& call, Tensor tensor, const Geometry& geometry,
                  const std::function<void(const Row&)>& visit);

/// Adds the bytes that those rows take.
void add_used_extents(const Call& call, Tensor tensor, const Geometry& geometry, std::vector<Extent>& used);

}  // namespace attnfuzz
