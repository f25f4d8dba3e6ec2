// Runs the stages of the gradients' oracle on the GPU, with a thread block for each row.
#include <cuda_runtime.h>

#include <string>

#include "oracle/backward/stages.hpp"
#include "oracle/backward/staging.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle::backward {
namespace {

constexpr int kTeamThreads = 256;
constexpr int kWarpSize = 32;

struct BlockTeam {
  static constexpr int lanes = kTeamThreads;
  int lane;

  ATTNFUZZ_ANYWHERE double sum(double x) const { return combined<false>(x); }
  ATTNFUZZ_ANYWHERE double max(double x) const { return combined<true>(x); }

  /// Every thread gets the same result.
  template <bool kIsMax>
  ATTNFUZZ_ANYWHERE double combined(double x) const {
#ifdef __CUDA_ARCH__
    __shared__ double of_warps[kTeamThreads / kWarpSize];
    const auto combine = [](double a, double b) { return kIsMax ? fmax(a, b) : a + b; };
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) x = combine(x, __shfl_xor_sync(~0U, x, mask));
    __syncthreads();
    if (lane % kWarpSize == 0) of_warps[lane / kWarpSize] = x;
    __syncthreads();
    x = of_warps[0];
    for (int warp = 1; warp < kTeamThreads / kWarpSize; ++warp) x = combine(x, of_warps[warp]);
#endif
    return x;
  }
};

template <class Stage>
__global__ void __launch_bounds__(kTeamThreads) run_stage(const Head head, const Block block) {
  Stage::run(BlockTeam{static_cast<int>(threadIdx.x)}, head, block, blockIdx.x);
}

// A thread block computes a square tile of both results, and each of its threads a 4 x 4 part of that.
constexpr int kTile = 64;
constexpr int kPart = 4;
constexpr int kSide = kTile / kPart;
constexpr int kTileDepth = 16;
/// A product that adds to its result is split along its depth, so that a few rows still fill the GPU.
constexpr std::int64_t kSplitDepth = 512;

__global__ void __launch_bounds__(kSide* kSide) multiply_tiles(const Product p, std::int64_t depth_of_split) {
  __shared__ double left_values[kTileDepth][kTile + 1];
  __shared__ double left_sizes[kTileDepth][kTile + 1];
  __shared__ double right[kTileDepth][kTile];
  const std::int64_t tiles_across = (p.columns + kTile - 1) / kTile;
  const std::int64_t first_row = blockIdx.x / tiles_across * kTile;
  const std::int64_t first_column = blockIdx.x % tiles_across * kTile;
  const std::int64_t end = std::min(p.depth, (blockIdx.y + 1) * depth_of_split);
  const int thread = static_cast<int>(threadIdx.x);
  const int x = thread % kSide;
  const int y = thread / kSide;
  double values[kPart][kPart] = {};
  double sizes[kPart][kPart] = {};
  for (std::int64_t begin = blockIdx.y * depth_of_split; begin < end; begin += kTileDepth) {
    __syncthreads();
    for (int n = thread; n < kTile * kTileDepth; n += kSide * kSide) {
      const std::int64_t row = first_row + n / kTileDepth;
      const std::int64_t along = begin + n % kTileDepth;
      const bool has_left = row < p.rows && along < end;
      left_values[n % kTileDepth][n / kTileDepth] = has_left ? p.left.values[row * p.left.stride + along] : 0;
      left_sizes[n % kTileDepth][n / kTileDepth] = has_left ? p.left.sizes[row * p.left.stride + along] : 0;
      const std::int64_t k = begin + n / kTile;
      const std::int64_t c = first_column + n % kTile;
      right[n / kTile][n % kTile] =
          k < end && c < p.columns
              ? p.right.data[c / kPanel * p.right.panel_stride + k * p.right.depth_stride + c % kPanel]
              : 0;
    }
    __syncthreads();
    for (int k = 0; k < kTileDepth; ++k) {
      ATTNFUZZ_UNROLL
      for (int i = 0; i < kPart; ++i) {
        ATTNFUZZ_UNROLL
        for (int j = 0; j < kPart; ++j) {
          values[i][j] += left_values[k][y + i * kSide] * right[k][x + j * kSide];
          sizes[i][j] += left_sizes[k][y + i * kSide] * fabs(right[k][x + j * kSide]);
        }
      }
    }
  }
  ATTNFUZZ_UNROLL
  for (int n = 0; n < kPart * kPart; ++n) {
    const std::int64_t row = first_row + y + std::int64_t{n / kPart} * kSide;
    const std::int64_t column = first_column + x + std::int64_t{n % kPart} * kSide;
    if (row >= p.rows || column >= p.columns) continue;
    const Line result(p.result, row);
    if (p.adds) {
      atomicAdd(&result.value(column), values[n / kPart][n % kPart]);
      atomicAdd(&result.size(column), sizes[n / kPart][n % kPart]);
    } else {
      result.set(column, values[n / kPart][n % kPart], sizes[n / kPart][n % kPart]);
    }
  }
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  // CUDA keeps an error until it is read, and a subject would then take it for its own.
  cudaGetLastError();
  throw Error(std::string("the GPU oracle could not ") + action + ": " + cudaGetErrorString(status));
}

class OnGpu {
 public:
  OnGpu() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream"); }

  void run(StagedHead& staged) {
    reserve(staged.bytes() + staged.scratch_bytes());
    const std::size_t inputs = staged.input_bytes();
    const std::size_t results = staged.bytes() - inputs;
    check(cudaMemcpyAsync(memory_, staged.data(), inputs, cudaMemcpyHostToDevice, stream_),
          "copy its inputs");
    check(cudaMemsetAsync(memory_ + inputs, 0, results, stream_), "clear its results");
    const Head head = staged.placed_at(memory_, memory_ + staged.bytes());
    for (const Block& block : staged.blocks()) run_block(*this, head, block);
    check(cudaGetLastError(), "launch its kernels");
    check(cudaMemcpyAsync(staged.data() + inputs, memory_ + inputs, results, cudaMemcpyDeviceToHost, stream_),
          "copy its results");
    check(cudaStreamSynchronize(stream_), "finish its work");
  }

  template <class Stage>
  void rows(const Head& head, const Block& block) const {
    run_stage<Stage><<<static_cast<unsigned>(block.rows), kTeamThreads, 0, stream_>>>(head, block);
  }

  void multiply(const Product& p) const {
    const auto parts = [](std::int64_t size, std::int64_t part) {
      return static_cast<unsigned>((size + part - 1) / part);
    };
    const std::int64_t depth_of_split = p.adds ? kSplitDepth : p.depth;
    const dim3 grid(parts(p.rows, kTile) * parts(p.columns, kTile), parts(p.depth, depth_of_split));
    multiply_tiles<<<grid, kSide * kSide, 0, stream_>>>(p, depth_of_split);
  }

 private:
  void reserve(std::size_t bytes) {
    if (bytes <= capacity_) return;
    cudaFree(memory_);
    memory_ = nullptr;
    capacity_ = 0;
    check(cudaMalloc(&memory_, bytes + bytes / 4), "get its memory");
    capacity_ = bytes + bytes / 4;
  }

  cudaStream_t stream_ = nullptr;
  std::byte* memory_ = nullptr;
  std::size_t capacity_ = 0;
};

}  // namespace

void run_on_gpu(StagedHead& staged) {
  static OnGpu gpu;
  if (staged.bytes() > 0) gpu.run(staged);
}

}  // namespace attnfuzz::oracle::backward
