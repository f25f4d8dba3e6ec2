#pragma once

#include <span>
#include <vector>

#include "problem/tensor/view.hpp"

namespace attnfuzz {

/// A contiguous [token, head, column] tensor that holds all requests, one after another.
class DenseTensor {
 public:
  DenseTensor() = default;
  DenseTensor(Dtype dtype, std::int64_t tokens, int heads, int columns)
      : dtype_(dtype), heads_(heads), columns_(columns), bytes_(tokens * heads * columns * bytes_of(dtype)) {}

  bool empty() const { return bytes_.empty(); }
  Dtype dtype() const { return dtype_; }
  int heads() const { return heads_; }
  int columns() const { return columns_; }
  std::span<const std::byte> bytes() const { return bytes_; }
  std::byte* row(std::int64_t token, int head) { return bytes_.data() + offset(token, head); }
  const std::byte* row(std::int64_t token, int head) const { return bytes_.data() + offset(token, head); }

  TensorView from(std::int64_t token) const {
    return {row(token, 0), dtype_, std::int64_t{heads_} * columns_, columns_};
  }

 private:
  std::int64_t offset(std::int64_t token, int head) const {
    return (token * heads_ + head) * columns_ * bytes_of(dtype_);
  }

  Dtype dtype_ = Dtype::fp32;
  int heads_ = 0;
  int columns_ = 0;
  std::vector<std::byte> bytes_;
};

}  // namespace attnfuzz
