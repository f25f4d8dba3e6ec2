// Makes all the copies of a small call in one kernel. When workers share a GPU, each change between a copy
// engine and the multiprocessors costs a process its turn, so a call that is kernels throughout needs the
// fewest turns.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace attnfuzz {

/// Each side is device memory or pinned host memory.
struct Transfer {
  std::byte* target = nullptr;
  std::byte* source = nullptr;
  std::size_t bytes = 0;
};

/// Loads the kernel, and returns false if this build has none for the GPU.
bool can_copy_in_one_kernel();

bool fits_one_kernel(std::span<const Transfer> transfers);

/// With `clears`, the sources are zeros afterwards.
cudaError_t copy_in_one_kernel(std::span<const Transfer> transfers, bool clears, cudaStream_t stream);

}  // namespace attnfuzz
