// Where each row of a call's tensors lies in its buffer.
#pragma once

#include <vector>

#include "harness/memory/guarded_tensors.hpp"
#include "problem/attention/shapes.hpp"

namespace attnfuzz {

void for_each_row(const Call& call, Tensor tensor, const Geometry& geometry, const RowVisitor& visit);

/// Appends a range of bytes, or extends the last one if that ends just before it.
void add_extent(Extent extent, std::vector<Extent>& used);
/// Appends the byte ranges that the tensor's rows occupy to `used`.
void add_used_extents(const Call& call, Tensor tensor, const Geometry& geometry, std::vector<Extent>& used);

}  // namespace attnfuzz
