// Guarded and sparse GPU memory, through the driver's virtual-memory calls.
#pragma once

#include <memory>
#include <span>

#include "harness/device/device.hpp"

namespace attnfuzz {

/// Maps memory on the current device, whose context must exist. It must outlive its regions.
class CudaMemory {
 public:
  CudaMemory();
  CudaMemory(const CudaMemory&) = delete;
  CudaMemory& operator=(const CudaMemory&) = delete;
  ~CudaMemory();

  /// See Device::map().
  std::unique_ptr<Region> map(std::int64_t bytes, std::span<const Extent> live);

  struct Driver;

 private:
  std::unique_ptr<Driver> driver_;
};

}  // namespace attnfuzz
