// What the GPU oracle needs of a device. Tests also supply one that runs the same kernels on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "oracle/attention/gpu/round.hpp"

namespace attnfuzz::oracle::gpu {

using Memory = std::unique_ptr<void, std::function<void(void*)>>;

/// Work is done in the order of the calls, except between kernels of different queues. Any failure is thrown
/// as an Error.
class Machine {
 public:
  virtual ~Machine() = default;

  /// Aligned to 16 bytes at least.
  virtual Memory allocate(std::size_t bytes) = 0;
  /// The source may change as soon as this returns.
  virtual void upload(void* target, const void* source, std::size_t bytes) = 0;
  virtual void download(void* target, const void* source, std::size_t bytes) = 0;
  /// On `blocks` blocks of kThreads threads.
  virtual void run(Kernel kernel, std::int64_t blocks, const Round& round) = 0;
};

/// The calling thread's current GPU. Throws an Error that says why if there is none.
Machine& cuda_machine();

}  // namespace attnfuzz::oracle::gpu
