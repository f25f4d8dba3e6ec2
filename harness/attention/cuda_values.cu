#include <cuda_runtime.h>

#include <memory>

#include "harness/attention/cuda_values.hpp"
#include "problem/attention/patterns.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

constexpr int kGeneratingThreads = 128;
/// Each thread has a row on its stack, and the driver reserves that stack for every thread the GPU can hold.
constexpr int kMostColumns = 256;

/// The fields of Values, with the probes on the device.
struct PlainValues {
  std::uint32_t seed;
  ScorePattern scores;
  float score_gain;
  int needle;
  ValuePattern v;
  float v_gain;
  std::span<const int> probes;
  float k_gain;
};

struct TokenBatch {
  PlainValues values;
  Tensor tensor;
  Dtype dtype;
  int heads;
  bool same_in_all_heads;
  int columns;
  std::span<const RowId> tokens;
  std::byte* target;
};

/// A thread takes one head of one token.
__global__ void generate_rows(const TokenBatch batch) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kGeneratingThreads + threadIdx.x;
  if (row >= std::ssize(batch.tokens) * batch.heads) return;
  RowId id = batch.tokens[row / batch.heads];
  id.head = batch.same_in_all_heads ? 0 : static_cast<int>(row % batch.heads);
  float scratch[kMostColumns];
  const std::span<float> columns(scratch, batch.columns);
  if (batch.tensor == Tensor::q) {
    patterns::q(batch.values, id, columns);
  } else if (batch.tensor == Tensor::k) {
    patterns::k(batch.values, id, columns);
  } else {
    patterns::v(batch.values, id, columns);
  }
  for (int c = 0; c < batch.columns; ++c) {
    store(batch.dtype, saturated(batch.dtype, columns[c]),
          batch.target + (row * batch.columns + c) * bytes_of(batch.dtype));
  }
}

/// Returns null if the device has no room.
template <class T>
auto device_array(std::int64_t length) {
  T* data = nullptr;
  if (cudaMalloc(&data, (length + 1) * sizeof(T)) != cudaSuccess) data = nullptr;
  return std::unique_ptr<T, cudaError_t (*)(void*)>(data, cudaFree);
}

bool copied(void* target, const void* source, std::size_t bytes) {
  return bytes == 0 || cudaMemcpy(target, source, bytes, cudaMemcpyDefault) == cudaSuccess;
}

bool generate_into(DenseTensor& target, const Call& call, Tensor tensor, std::span<const RowId> tokens) {
  const Values& values = call.values;
  const std::size_t bytes = target.bytes().size();
  const auto probes = device_array<int>(std::ssize(values.probes));
  const auto ids = device_array<RowId>(std::ssize(tokens));
  const auto staged = device_array<std::byte>(target.is_on_gpu() ? 0 : bytes);
  if (!probes || !ids || !staged || !copied(ids.get(), tokens.data(), tokens.size_bytes()) ||
      !copied(probes.get(), values.probes.data(), values.probes.size() * sizeof(int)))
    return false;
  const PlainValues plain{values.seed,
                          values.scores,
                          values.score_gain,
                          values.needle,
                          values.v,
                          values.v_gain,
                          {probes.get(), values.probes.size()},
                          values.k_gain};
  const TokenBatch batch{plain,
                         tensor,
                         target.dtype(),
                         target.heads(),
                         call.broadcast_kv && tensor != Tensor::q,
                         target.columns(),
                         {ids.get(), tokens.size()},
                         target.is_on_gpu() ? target.row(0, 0) : staged.get()};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(ceil_div(std::ssize(tokens) * target.heads(), kGeneratingThreads));
  config.blockDim = dim3(kGeneratingThreads);
  if (cudaLaunchKernelEx(&config, generate_rows, batch) != cudaSuccess) return false;
  return target.is_on_gpu() ? cudaStreamSynchronize(nullptr) == cudaSuccess
                            : copied(target.row(0, 0), staged.get(), bytes);
}

}  // namespace

std::optional<DenseTensor> generate_on_gpu(const Call& call, Tensor tensor, std::span<const RowId> tokens) {
  const auto [heads, size] = row_shape(call, tensor);
  if (size > kMostColumns) return std::nullopt;
  const Dtype dtype = dtype_of(call, tensor);
  const bool is_large = std::ssize(tokens) * heads * size * bytes_of(dtype) >= kLargeBytes;
  DenseTensor made(dtype, std::ssize(tokens), heads, size, is_large ? gpu_memory() : nullptr);
  if (generate_into(made, call, tensor, tokens)) return made;
  recover_gpu();
  return std::nullopt;
}

void recover_gpu() {
  cudaGetLastError();
  const cudaError_t status = cudaDeviceSynchronize();
  if (status != cudaSuccess && status != cudaErrorInsufficientDriver && status != cudaErrorNoDevice)
    throw Error(std::string("the GPU failed in attnfuzz's own work: ") + cudaGetErrorString(status) +
                "; try --oracle cpu");
}

}  // namespace attnfuzz
