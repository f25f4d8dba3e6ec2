#include <cuda_runtime.h>

#include <array>
#include <string>
#include <utility>

#include "oracle/attention/gpu/kernels.hpp"
#include "oracle/attention/gpu/machine.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle::gpu {
namespace {

struct OnCuda {
  static ORACLE_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  static ORACLE_DEVICE std::int64_t block() { return blockIdx.x; }
  static ORACLE_DEVICE void sync_block() { __syncthreads(); }
  static ORACLE_DEVICE void sync_warp() { __syncwarp(); }

  /// Returns the value that the lane with index `lane ^ mask` passed.
  template <class T>
  static ORACLE_DEVICE T shuffle_xor(T value, int mask) {
    static_assert(sizeof(T) % 4 == 0);
    unsigned words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    ORACLE_UNROLL
    for (unsigned& word : words) word = __shfl_xor_sync(~0U, word, mask);
    memcpy(&value, words, sizeof value);
    return value;
  }

  template <class T>
  static ORACLE_DEVICE T& shared() {
    extern __shared__ __align__(16) unsigned char shared_bytes[];
    return *reinterpret_cast<T*>(shared_bytes);
  }

  /// Adds the product of a 16 x 8 and an 8 x 8 matrix to `sums`. Lane 4·g + t holds elements (g, t), (g + 8,
  /// t), (g, t + 4) and (g + 8, t + 4) of `a`, and (t, g) and (t + 4, g) of `b`. Of the sums it holds columns
  /// 2·t and 2·t + 1, first of row g and then of row g + 8.
  static ORACLE_DEVICE void mma(double (&sums)[4], const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#elif defined(__CUDA_ARCH__)
    ORACLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
                   : "d"(a[i]), "d"(b[i / 2]));
    }
#endif
  }

  /// The same for operands that are exact in TF32.
  static ORACLE_DEVICE void mma(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
  }

  /// Merges atomically. An integer maximum suits the ratio, since doubles >= 0 order as their bits do.
  static ORACLE_DEVICE void merge(Summary& total, const Summary& part) {
    const auto word = [](auto& number) { return reinterpret_cast<unsigned long long*>(&number); };
    atomicAdd(word(total.tally.judged), part.tally.judged);
    if (part.tally.not_judged > 0) atomicAdd(word(total.tally.not_judged), part.tally.not_judged);
    if (part.tally.lse_judged > 0) atomicAdd(word(total.tally.lse_judged), part.tally.lse_judged);
    if (part.tally.lse_not_judged > 0) atomicAdd(word(total.tally.lse_not_judged), part.tally.lse_not_judged);
    atomicMax(word(total.tally.worst_ratio), __double_as_longlong(part.tally.worst_ratio));
    if (part.tally.wrong == 0) return;
    atomicAdd(word(total.tally.wrong), part.tally.wrong);
    atomicMin(word(total.first_wrong), part.first_wrong);
  }
};

/// The two product kernels run fewer blocks, because they need every register to prefetch their operands.
constexpr int blocks_at_once(Kernel kernel) {
  return kernel == Kernel::score || kernel == Kernel::weigh ? 2 : 5;
}

template <Kernel kKernel>
__global__ __launch_bounds__(kThreads,
                             blocks_at_once(kKernel)) void run_kernel(const __grid_constant__ Round round) {
  run_thread<OnCuda>(kKernel, round);
}

constexpr std::array kKernels{run_kernel<Kernel::widen_keys>, run_kernel<Kernel::widen_queries>,
                              run_kernel<Kernel::score>,      run_kernel<Kernel::normalise>,
                              run_kernel<Kernel::weigh>,      run_kernel<Kernel::finish>};

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw Error(std::string("the GPU oracle cannot ") + action + ": " + cudaGetErrorString(status));
}

/// It uses its own streams and memory pool, so that it does not disturb a subject in the same process.
class CudaMachine final : public Machine {
 public:
  CudaMachine() {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
      throw Error("the GPU oracle needs a GPU, and no NVIDIA driver is installed");
    // Do this first, because it is the call that fails if the kernels were not built for this GPU.
    for (const Kernel kernel : {Kernel::score, Kernel::weigh}) {
      check(
          cudaFuncSetAttribute(kKernels.at(static_cast<std::size_t>(kernel)),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_of<OnCuda>(kernel)),
          "load its kernels");
    }
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "find a GPU");
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    check(cudaGetDevice(&properties.location.id), "find a GPU");
    check(cudaMemPoolCreate(&pool_, &properties), "make a memory pool");
    // Mapping memory takes longer than judging, so the pool keeps up to 1/64 of the GPU's memory between
    // calls. Eight workers then still leave seven eighths to the subject.
    std::uint64_t kept = std::min<std::uint64_t>(std::uint64_t{1} << 30U, total / 64);
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept), "make a memory pool");
    for (cudaStream_t& stream : streams_)
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
  }

  Memory allocate(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMallocFromPoolAsync(&data, bytes, pool_, joined()), "allocate memory");
    return {data, [this](void* freed) { cudaFreeAsync(freed, joined()); }};
  }

  void upload(void* target, const void* source, std::size_t bytes) override {
    copy(target, source, bytes, cudaMemcpyHostToDevice);
  }
  void download(void* target, const void* source, std::size_t bytes) override {
    copy(target, source, bytes, cudaMemcpyDeviceToHost);
  }

  bool holds(const void* address) const override {
    cudaPointerAttributes attributes{};
    return cudaPointerGetAttributes(&attributes, address) == cudaSuccess &&
           attributes.type == cudaMemoryTypeManaged;
  }

  void run(Kernel kernel, std::int64_t blocks, const Round& round) override {
    if (!std::exchange(forked_, true)) order(streams_[0], streams_[1]);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(blocks);
    config.blockDim = dim3(kThreads);
    config.dynamicSmemBytes = shared_bytes_of<OnCuda>(kernel);
    config.stream = streams_.at(round.queue);
    check(cudaLaunchKernelEx(&config, kKernels.at(static_cast<std::size_t>(kernel)), round),
          "start a kernel");
  }

 private:
  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) {
    check(cudaMemcpyAsync(target, source, bytes, kind, joined()), "copy");
    check(cudaStreamSynchronize(joined()), "finish its work");
  }

  /// Makes `then` wait for `first`. This fails only if the context is lost, which a later call reports.
  void order(cudaStream_t first, cudaStream_t then) {
    cudaEventRecord(event_, first);
    cudaStreamWaitEvent(then, event_);
  }

  /// Returns a stream that is ordered after all the work submitted so far.
  cudaStream_t joined() {
    if (std::exchange(forked_, false)) order(streams_[1], streams_[0]);
    return streams_[0];
  }

  static_assert(kQueues == 2);
  cudaMemPool_t pool_ = nullptr;
  std::array<cudaStream_t, kQueues> streams_{};
  cudaEvent_t event_ = nullptr;
  bool forked_ = false;
};

}  // namespace

Machine& cuda_machine() {
  // The driver frees its pool and streams when the process ends.
  static CudaMachine machine;
  return machine;
}

}  // namespace attnfuzz::oracle::gpu
