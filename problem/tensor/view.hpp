#pragma once

#include <cstddef>
#include <cstdint>

#include "problem/tensor/dtype.hpp"

namespace attnfuzz {

/// One request's part of a tensor, indexed by [token, head, column]. Strides count elements.
struct TensorView {
  const std::byte* data = nullptr;
  Dtype dtype = Dtype::fp32;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t column_stride = 1;

  constexpr const std::byte* address(std::int64_t token, std::int64_t head, std::int64_t column) const {
    return data + (token * token_stride + head * head_stride + column * column_stride) * bytes_of(dtype);
  }
  ATTNFUZZ_ANYWHERE float at(std::int64_t token, std::int64_t head, std::int64_t column) const {
    return load(dtype, address(token, head, column));
  }
};

}  // namespace attnfuzz
