#include <cuda_runtime.h>

#include <algorithm>
#include <string>

#include "harness/memory/tensor_memory.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

constexpr int kBlockThreads = 256;
constexpr int kWarpLanes = 32;
constexpr std::int64_t kMostBlocks = 1 << 14;
constexpr unsigned long long kNotFound = ~0ULL;
/// An allocation must leave this much of the GPU's memory free, for the subject and the oracle.
constexpr std::size_t kSpareBytes = std::size_t{2} << 30U;

/// Calls `visit` for this thread's share of [0, count).
template <class Visit>
__device__ void for_own_indices(std::size_t count, Visit visit) {
  const std::size_t threads = std::size_t{gridDim.x} * kBlockThreads;
  for (std::size_t i = std::size_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count; i += threads)
    visit(i);
}

// The next two kernels take 16 bytes at a time, so they need the alignment that allocate() gives.
__global__ void fill_bytes(std::byte* target, std::size_t bytes, std::uint32_t word) {
  for_own_indices(bytes / 16,
                  [&](std::size_t i) { reinterpret_cast<uint4*>(target)[i] = {word, word, word, word}; });
  for_own_indices(bytes % 16, [&](std::size_t i) {
    target[bytes / 16 * 16 + i] = static_cast<std::byte>(word >> i % 4 * 8);
  });
}

__global__ void compare_bytes(const std::byte* a, const std::byte* b, std::size_t bytes,
                              unsigned long long* first) {
  for_own_indices(bytes / 16 + 1, [&](std::size_t i) {
    if (i < bytes / 16) {
      const uint4 x = reinterpret_cast<const uint4*>(a)[i];
      const uint4 y = reinterpret_cast<const uint4*>(b)[i];
      if (x.x == y.x && x.y == y.y && x.z == y.z && x.w == y.w) return;
    }
    std::size_t at = 16 * i;
    while (at < bytes && a[at] == b[at]) ++at;
    if (at < bytes && at < *first) atomicMin(first, at);
  });
}

template <class Word>
__global__ void find_word(const Word* words, std::size_t count, Word wanted, unsigned long long* first) {
  for_own_indices(count, [&](std::size_t i) {
    if (words[i] == wanted && i < *first) atomicMin(first, i);
  });
}

/// A warp takes one head of one token.
template <class Word>
__global__ void copy_words(const RowCopy copy) {
  for_own_indices(copy.tokens.size() * copy.heads * kWarpLanes, [&](std::size_t i) {
    const std::size_t row = i / kWarpLanes;
    const RowCopy::Token token = copy.tokens[row / copy.heads];
    const auto head = static_cast<std::int64_t>(row % copy.heads);
    Word* target = reinterpret_cast<Word*>(copy.target) + token.to + head * copy.to.head;
    const Word* source =
        reinterpret_cast<const Word*>(copy.source.data()) + token.from + head * copy.from.head;
    for (int c = static_cast<int>(i % kWarpLanes); c < copy.groups * copy.group_columns; c += kWarpLanes) {
      const int group = c / copy.group_columns;
      const int column = c % copy.group_columns;
      target[group * copy.to.group + column * copy.to.column] =
          source[group * copy.from.group + column * copy.from.column];
    }
  });
}

/// Calls `visit` with an unsigned integer of this size.
void with_word(int bytes, const auto& visit) {
  if (bytes == 1) return visit(std::uint8_t{});
  if (bytes == 2) return visit(std::uint16_t{});
  visit(std::uint32_t{});
}

void require(cudaError_t status) {
  if (status != cudaSuccess) {
    throw Error(std::string("the GPU failed in attnfuzz's own work: ") + cudaGetErrorString(status) +
                "; try --oracle cpu");
  }
}

template <class T>
std::unique_ptr<T, cudaError_t (*)(void*)> copy_on_gpu(std::span<const T> values, cudaStream_t stream) {
  T* data = nullptr;
  require(cudaMalloc(&data, values.size_bytes()));
  std::unique_ptr<T, cudaError_t (*)(void*)> held(data, cudaFree);
  require(cudaMemcpyAsync(data, values.data(), values.size_bytes(), cudaMemcpyHostToDevice, stream));
  return held;
}

/// This is CUDA's managed memory, so the few rows that the host needs come to it by page faults.
class GpuMemory final : public TensorMemory {
 public:
  static bool is_supported() {
    int is_concurrent = 0;
    cudaFuncAttributes attributes{};
    return cudaDeviceGetAttribute(&is_concurrent, cudaDevAttrConcurrentManagedAccess, 0) == cudaSuccess &&
           is_concurrent != 0 && cudaFuncGetAttributes(&attributes, fill_bytes) == cudaSuccess;
  }

  GpuMemory() {
    require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    require(cudaMalloc(&first_, sizeof *first_));
  }

  std::shared_ptr<std::byte[]> allocate(std::size_t bytes) override {
    std::size_t free = 0;
    std::size_t total = 0;
    require(cudaMemGetInfo(&free, &total));
    std::byte* data = nullptr;
    if (free < 2 * bytes + kSpareBytes || cudaMallocManaged(&data, bytes) != cudaSuccess) return nullptr;
    std::shared_ptr<std::byte[]> held(data, cudaFree);
    // Placing the pages beforehand is many times faster than letting a kernel fault them in.
#if CUDART_VERSION >= 13000
    require(cudaMemPrefetchAsync(data, bytes, {cudaMemLocationTypeDevice, 0}, 0, stream_));
#else
    require(cudaMemPrefetchAsync(data, bytes, 0, stream_));
#endif
    require(cudaStreamSynchronize(stream_));
    return held;
  }

  void fill(std::span<std::byte> target, ElementBits element) override {
    const std::uint32_t repeats = element.bytes == 1 ? 0x01010101 : element.bytes == 2 ? 0x00010001 : 1;
    run(fill_bytes, target.size() / 16, target.data(), target.size(), element.bits * repeats);
  }

  void copy_rows(const RowCopy& copy) override {
    if (copy.tokens.empty()) return;
    cudaPointerAttributes source{};
    require(cudaPointerGetAttributes(&source, copy.source.data()));
    RowCopy on_gpu = copy;
    std::shared_ptr<std::byte> staged;
    if (source.type != cudaMemoryTypeManaged) {
      staged = copy_on_gpu(copy.source, stream_);
      on_gpu.source = {staged.get(), copy.source.size()};
    }
    const auto tokens = copy_on_gpu(copy.tokens, stream_);
    on_gpu.tokens = {tokens.get(), copy.tokens.size()};
    with_word(copy.element, [&]<class Word>(Word) {
      run(copy_words<Word>, copy.tokens.size() * copy.heads * kWarpLanes, on_gpu);
    });
  }

  std::optional<std::size_t> first_difference(const std::byte* a, const std::byte* b,
                                              std::size_t bytes) override {
    return search([&] { run(compare_bytes, bytes / 16, a, b, bytes, first_); });
  }

  std::optional<std::size_t> find(std::span<const std::byte> elements, ElementBits element) override {
    const std::size_t count = elements.size() / element.bytes;
    return search([&] {
      with_word(element.bytes, [&]<class Word>(Word) {
        run(find_word<Word>, count, reinterpret_cast<const Word*>(elements.data()), count,
            static_cast<Word>(element.bits), first_);
      });
    });
  }

 private:
  template <class Kernel, class... Arguments>
  void run(Kernel kernel, std::size_t threads, Arguments... arguments) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(std::min(static_cast<std::int64_t>(threads) / kBlockThreads + 1, kMostBlocks));
    config.blockDim = dim3(kBlockThreads);
    config.stream = stream_;
    require(cudaLaunchKernelEx(&config, kernel, arguments...));
    require(cudaStreamSynchronize(stream_));
  }

  /// `launch` runs a kernel that lowers *first_ to the first index that it finds.
  template <class Launch>
  std::optional<std::size_t> search(const Launch& launch) {
    require(cudaMemsetAsync(first_, 0xff, sizeof *first_, stream_));
    launch();
    unsigned long long first = kNotFound;
    require(cudaMemcpyAsync(&first, first_, sizeof first, cudaMemcpyDeviceToHost, stream_));
    require(cudaStreamSynchronize(stream_));
    return first == kNotFound ? std::nullopt : std::optional<std::size_t>(first);
  }

  cudaStream_t stream_ = nullptr;
  unsigned long long* first_ = nullptr;
};

}  // namespace

TensorMemory* gpu_memory() {
  // The driver frees its stream and memory when the process ends.
  static std::optional<GpuMemory> memory =
      GpuMemory::is_supported() ? std::optional<GpuMemory>(std::in_place) : std::nullopt;
  return memory ? &*memory : nullptr;
}

}  // namespace attnfuzz
