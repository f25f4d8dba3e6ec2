// Lets one test program drive both builds of the kernels.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "attnfuzz/kernels/backward.hpp"
#include "attnfuzz/simt/types.hpp"

namespace attnfuzz::kernels::testing {

/// One lane's operands and results of two mma's that share their left operand.
struct MmaLane {
  std::uint32_t a[1][4];
  std::uint32_t b[1][4];
  float c[1][2][4];
};

/// What one lane gets from a 16 by 16 matrix whose elements are their own indices.
struct MovesLane {
  std::uint32_t straight[1][4];
  std::uint32_t transposed[1][4];
  int from_lane_5;
  int from_xor_3;
};

struct Conversion {
  float input;
  std::uint32_t fp16_pair;  ///< The input and its negative.
  std::uint32_t bf16_pair;
  float through_fp16;
  float through_bf16;
  float power_of_two;
};

using Kernel = Status (*)(const Arguments&);

struct BackEnd {
  Kernel plain;
  Kernel prefill;
  Kernel decode;
  std::size_t (*workspace_size)(const Arguments&);
  Status (*merge)(const MergeArguments&);
  Status (*plain_backward)(const BackwardArguments&);
  Status (*backward)(const BackwardArguments&);
  std::size_t (*backward_workspace_size)(const BackwardArguments&);

  simt::LaunchResult (*probe_mma)(MmaLane* lanes, int warps, bool bf16);
  simt::LaunchResult (*probe_moves)(const std::uint16_t* matrix, MovesLane* lanes);
  simt::LaunchResult (*probe_conversions)(Conversion* conversions, int warps);

  std::shared_ptr<void> (*allocate)(std::size_t bytes);
  /// In either direction, after all earlier work. Throws if any of that work failed.
  void (*copy)(void* target, const void* source, std::size_t bytes);
  /// Captures the launches that `work` makes on the stream it is given, and returns a function to replay
  /// them.
  std::function<void()> (*capture)(const std::function<void(void* stream)>& work);
};

const BackEnd& cpu_back_end();
/// Null without CUDA or without a GPU.
const BackEnd* cuda_back_end();
bool gpu_is_hopper();

/// An array in a back end's memory.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const BackEnd& back_end, const std::vector<T>& values)
      : back_end_(&back_end),
        size_(values.size()),
        memory_(size_ == 0 ? nullptr : back_end.allocate(size_ * sizeof(T))) {
    write(values);
  }

  T* data() const { return static_cast<T*>(memory_.get()); }

  void write(const std::vector<T>& values) {
    if (size_ != 0) back_end_->copy(data(), values.data(), size_ * sizeof(T));
  }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    if (size_ != 0) back_end_->copy(values.data(), data(), size_ * sizeof(T));
    return values;
  }

 private:
  const BackEnd* back_end_ = nullptr;
  std::size_t size_ = 0;
  std::shared_ptr<void> memory_;
};

}  // namespace attnfuzz::kernels::testing
