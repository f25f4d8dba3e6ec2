// An ordinary CUDA kernel and its adapter in one file. One thread takes one head of one query row.
#include <attnfuzz/subject.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>

namespace {

constexpr int kHeadSize = 64;
constexpr int kThreads = 64;

__device__ __half* row_of(const AttnfuzzTensor& tensor, int64_t token, int64_t head) {
  return static_cast<__half*>(tensor.data) + token * tensor.strides[0] + head * tensor.strides[1];
}

__global__ void attend(AttnfuzzCall call) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / call.q.shape[1];
  const int64_t head = index % call.q.shape[1];
  if (row >= call.q.shape[0]) return;
  const int64_t keys = call.k.shape[0] - (call.causal != 0 ? call.q.shape[0] - 1 - row : 0);

  const __half* q = row_of(call.q, row, head);
  float max = -INFINITY;
  float total = 0;
  float sums[kHeadSize] = {};
  for (int64_t key = 0; key < keys; ++key) {
    const __half* k = row_of(call.k, key, head);
    const __half* v = row_of(call.v, key, head);
    float score = 0;
    for (int i = 0; i < kHeadSize; ++i) score += __half2float(q[i]) * __half2float(k[i]);
    score *= call.softmax_scale;

    const float new_max = fmaxf(max, score);
    const float fade = expf(max - new_max);
    const float weight = expf(score - new_max);
    max = new_max;
    total = total * fade + weight;
    for (int i = 0; i < kHeadSize; ++i) sums[i] = sums[i] * fade + weight * __half2float(v[i]);
  }
  __half* out = row_of(call.out, row, head);
  for (int i = 0; i < kHeadSize; ++i) out[i] = __float2half(keys > 0 ? sums[i] / total : 0);
}

AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  const int64_t blocks = (call->q.shape[0] * call->q.shape[1] + kThreads - 1) / kThreads;
  if (blocks == 0) return ATTNFUZZ_OK;
  attend<<<blocks, kThreads, 0, static_cast<cudaStream_t>(call->stream)>>>(*call);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) return attnfuzz_because(reason, ATTNFUZZ_FAILED, cudaGetErrorString(error));
  return ATTNFUZZ_OK;
}

constexpr AttnfuzzSubject kSubject{
    .abi_major = ATTNFUZZ_ABI_MAJOR,
    .abi_minor = ATTNFUZZ_ABI_MINOR,
    .name = "ordinary",
    .device = ATTNFUZZ_CUDA,
    .contract = R"({"dtypes": ["fp16"], "head_dims": [64], "features": ["causal", "scale"], "max_batch": 1})",
    .run = run};

}  // namespace

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) { return index == 0 ? &kSubject : nullptr; }
