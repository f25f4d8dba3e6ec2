// The device interface that the GPU oracle runs on. The tests implement it on the CPU, for the same kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "oracle/attention/gpu/round.hpp"

namespace attnfuzz::oracle::gpu {

using Memory = std::unique_ptr<void, std::function<void(void*)>>;

/// Operations run in call order, but kernels in different queues may overlap. Any failure throws an Error.
class Machine {
 public:
  virtual ~Machine() = default;

  /// The memory is aligned to at least 16 bytes.
  virtual Memory allocate(std::size_t bytes) = 0;
  /// The source may change as soon as this returns.
  virtual void upload(void* target, const void* source, std::size_t bytes) = 0;
  virtual void download(void* target, const void* source, std::size_t bytes) = 0;
  /// Whether kernels can read this address without an upload.
  virtual bool holds(const void* /*address*/) const { return false; }
  /// Launches `blocks` blocks of kThreads threads.
  virtual void run(Kernel kernel, std::int64_t blocks, const Round& round) = 0;
};

/// The calling thread's current GPU. Throws an Error that says why if there is none.
Machine& cuda_machine();

}  // namespace attnfuzz::oracle::gpu
