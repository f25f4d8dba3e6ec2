// A paged decode kernel that knows nothing of attnfuzz, followed by its adapter.
#include <attnfuzz/subject.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>

namespace {

constexpr int kHeadSize = 128;
constexpr int kPageSize = 16;
constexpr int kLanes = 32;
constexpr int kColumns = kHeadSize / kLanes;

__device__ float warp_sum(float value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffU, value, step);
  return value;
}

// One warp takes one head of one request, and each lane takes every 32nd column. All tensors are contiguous.
__global__ void paged_decode(__half* out,                  // [requests, heads, kHeadSize]
                             const __half* q,              // [requests, heads, kHeadSize]
                             const __half* k_cache,        // [pages, kPageSize, kv_heads, kHeadSize]
                             const __half* v_cache,        // [pages, kPageSize, kv_heads, kHeadSize]
                             const int32_t* block_tables,  // [requests, table_width]
                             const int32_t* context_lens,  // [requests]
                             int64_t table_width, int64_t heads, int64_t kv_heads, float scale) {
  const int64_t request = blockIdx.x / heads;
  const int64_t kv_head = blockIdx.x % heads / (heads / kv_heads);
  const int64_t own = int64_t{blockIdx.x} * kHeadSize + threadIdx.x;

  float query[kColumns];
  for (int64_t i = 0; i < kColumns; ++i) query[i] = __half2float(q[own + i * kLanes]);

  float max = -INFINITY;
  float total = 0;
  float sums[kColumns] = {};
  for (int key = 0; key < context_lens[request]; ++key) {
    const int64_t page = block_tables[request * table_width + key / kPageSize];
    const int64_t slot = page * kPageSize + key % kPageSize;
    const int64_t at = (slot * kv_heads + kv_head) * kHeadSize + threadIdx.x;
    float product = 0;
    for (int64_t i = 0; i < kColumns; ++i) product += query[i] * __half2float(k_cache[at + i * kLanes]);
    const float score = warp_sum(product) * scale;

    const float new_max = fmaxf(max, score);
    const float fade = expf(max - new_max);
    const float weight = expf(score - new_max);
    max = new_max;
    total = total * fade + weight;
    for (int64_t i = 0; i < kColumns; ++i)
      sums[i] = sums[i] * fade + weight * __half2float(v_cache[at + i * kLanes]);
  }
  for (int64_t i = 0; i < kColumns; ++i) out[own + i * kLanes] = __float2half(sums[i] / total);
}

AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  const auto halves = [](const AttnfuzzTensor& tensor) { return static_cast<__half*>(tensor.data); };
  const auto ints = [](const AttnfuzzTensor& tensor) { return static_cast<const int32_t*>(tensor.data); };
  const int64_t heads = call->q.shape[1];
  paged_decode<<<call->q.shape[0] * heads, kLanes, 0, static_cast<cudaStream_t>(call->stream)>>>(
      halves(call->out), halves(call->q), halves(call->k), halves(call->v), ints(call->block_table),
      ints(call->seqused_k), call->block_table.strides[0], heads, call->k.shape[2], call->softmax_scale);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) return attnfuzz_because(reason, ATTNFUZZ_FAILED, cudaGetErrorString(error));
  return ATTNFUZZ_OK;
}

constexpr const char* kContract = R"({
  "dtypes": ["fp16"], "head_dims": [128], "page_sizes": [16], "max_q_len": 1, "max_kv_len": 32768,
  "features": ["paged", "gqa", "scale"],
  "without": ["strides", "empty_requests", "rows_without_keys"]
})";

constexpr AttnfuzzSubject kSubject{.abi_major = ATTNFUZZ_ABI_MAJOR,
                                   .abi_minor = ATTNFUZZ_ABI_MINOR,
                                   .name = "paged-decode",
                                   .device = ATTNFUZZ_CUDA,
                                   .contract = kContract,
                                   .run = run};

}  // namespace

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) { return index == 0 ? &kSubject : nullptr; }
