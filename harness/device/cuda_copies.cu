#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "harness/device/cuda_copies.hpp"

namespace attnfuzz {
namespace {

constexpr std::size_t kMostTransfers = 24;
constexpr std::size_t kMostBytesEach = 4 << 20;
constexpr std::size_t kCopyingBlocks = 32;
constexpr std::size_t kCopyingThreads = 256;

struct Transfers {
  std::array<Transfer, kMostTransfers> all;
  bool clears;
};

template <class Word>
__device__ void move_words(const Transfer& transfer, std::size_t begin, std::size_t end, bool clears) {
  auto* source = reinterpret_cast<Word*>(transfer.source);
  for (std::size_t i = begin + blockIdx.x * kCopyingThreads + threadIdx.x; i < end;
       i += kCopyingBlocks * kCopyingThreads) {
    reinterpret_cast<Word*>(transfer.target)[i] = source[i];
    if (clears) source[i] = {};
  }
}

/// Each row of the grid makes one transfer.
__global__ void move_all(const __grid_constant__ Transfers transfers) {
  const Transfer& own = transfers.all[blockIdx.y];
  const bool is_aligned =
      (reinterpret_cast<std::uintptr_t>(own.target) | reinterpret_cast<std::uintptr_t>(own.source)) %
          sizeof(uint4) ==
      0;
  const std::size_t words = is_aligned ? own.bytes / sizeof(uint4) : 0;
  move_words<uint4>(own, 0, words, transfers.clears);
  move_words<std::byte>(own, words * sizeof(uint4), own.bytes, transfers.clears);
  // A subject's kernel may be launched as a programmatic dependent, which does not wait for a flush.
  __threadfence();
}

}  // namespace

bool can_copy_in_one_kernel() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, move_all) == cudaSuccess;
}

bool fits_one_kernel(std::span<const Transfer> transfers) {
  return !transfers.empty() && transfers.size() <= kMostTransfers &&
         std::ranges::all_of(transfers, [](const Transfer& one) { return one.bytes <= kMostBytesEach; });
}

cudaError_t copy_in_one_kernel(std::span<const Transfer> transfers, bool clears, cudaStream_t stream) {
  Transfers arguments{.clears = clears};
  std::ranges::copy(transfers, arguments.all.begin());
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kCopyingBlocks, transfers.size());
  config.blockDim = dim3(kCopyingThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, move_all, arguments);
}

}  // namespace attnfuzz
