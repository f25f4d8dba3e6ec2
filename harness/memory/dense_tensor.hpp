#pragma once

#include <span>
#include <vector>

#include "harness/memory/tensor_memory.hpp"
#include "problem/tensor/view.hpp"

namespace attnfuzz {

/// A contiguous [token, head, column] tensor that holds all requests, one after another.
class DenseTensor {
 public:
  DenseTensor() = default;
  /// If `large` is set and has room, the tensor lies there, with undefined contents that its copies share.
  DenseTensor(Dtype dtype, std::int64_t tokens, int heads, int columns, TensorMemory* large = nullptr)
      : dtype_(dtype), heads_(heads), columns_(columns), size_(tokens * heads * columns * bytes_of(dtype)) {
    if (large != nullptr && size_ > 0) shared_ = large->allocate(size_);
    if (shared_) {
      memory_ = large;
    } else {
      own_.resize(size_);
    }
  }

  bool empty() const { return size_ == 0; }
  Dtype dtype() const { return dtype_; }
  int heads() const { return heads_; }
  int columns() const { return columns_; }
  TensorMemory& memory() const { return *memory_; }
  bool is_on_gpu() const { return shared_ != nullptr; }
  std::span<const std::byte> bytes() const { return {row(0, 0), size_}; }
  std::byte* row(std::int64_t token, int head) {
    return (shared_ ? shared_.get() : own_.data()) + offset(token, head);
  }
  const std::byte* row(std::int64_t token, int head) const {
    return (shared_ ? shared_.get() : own_.data()) + offset(token, head);
  }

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
  std::size_t size_ = 0;
  std::vector<std::byte> own_;
  std::shared_ptr<std::byte[]> shared_;
  TensorMemory* memory_ = &host_memory();
};

}  // namespace attnfuzz
