// Makes cuDNN's paged attention a subject.
#include <attnfuzz/subject.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <string>

#include "attention_graph.hpp"

namespace cudnn_subject {
namespace {

constexpr const char* kContract = R"({
  "dtypes": ["fp16", "bf16"], "head_dims": [64, 128], "page_sizes": [16, 128],
  "features": ["paged", "gqa", "scale", "causal", "top_left", "window", "right_window", "sinks", "lse", "graph"]
})";

constexpr int kThreads = 256;
constexpr std::size_t kAlignment = 256;
/// cuDNN says how much it needs only once it has a graph, which is after `setup`.
constexpr std::size_t kCudnnWorkspace = std::size_t{16} << 20U;

std::size_t aligned(std::size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

/// Where each request's rows start in Q, the output and the log-sum-exp, and how many it has.
struct RowArrays {
  std::int64_t *q, *out, *lse;
  std::int32_t* lengths;
};

std::size_t array_bytes(std::int64_t batch) { return aligned((batch + 1) * sizeof(std::int64_t)); }

RowArrays row_arrays(const AttnfuzzCall& call) {
  auto* const first = static_cast<std::int64_t*>(call.workspace);
  const std::size_t step = array_bytes(call.seqused_k.shape[0]) / sizeof(std::int64_t);
  return {first, first + step, first + 2 * step, reinterpret_cast<std::int32_t*>(first + 3 * step)};
}

/// On the device, so that a replayed graph follows new lengths.
__global__ void fill_row_arrays(AttnfuzzCall call, RowArrays arrays) {
  const auto* rows = static_cast<const std::int32_t*>(call.cu_seqlens_q.data);
  const std::int64_t batch = call.seqused_k.shape[0];
  for (std::int64_t i = threadIdx.x; i <= batch; i += blockDim.x) {
    arrays.q[i] = rows[i] * call.q.strides[0];
    arrays.out[i] = rows[i] * call.out.strides[0];
    arrays.lse[i] = rows[i] * call.lse.strides[1];
    if (i < batch) arrays.lengths[i] = rows[i + 1] - rows[i];
  }
}

/// cuDNN's documentation lets it skip a request with a length of 0, whose rows must still get their answer.
/// One block takes one request.
__global__ void answer_requests_without_keys(AttnfuzzCall call) {
  if (static_cast<const std::int32_t*>(call.seqused_k.data)[blockIdx.x] > 0) return;
  const auto* rows = static_cast<const std::int32_t*>(call.cu_seqlens_q.data) + blockIdx.x;
  const auto* sinks = static_cast<const float*>(call.sinks.data);
  const std::int64_t heads = call.q.shape[1];
  for (std::int64_t i = rows[0] * heads + threadIdx.x; i < rows[1] * heads; i += blockDim.x) {
    const std::int64_t row = i / heads;
    const std::int64_t head = i % heads;
    auto* out =
        static_cast<std::uint16_t*>(call.out.data) + row * call.out.strides[0] + head * call.out.strides[1];
    for (int column = 0; column < call.out.shape[2]; ++column) out[column] = 0;
    if (auto* lse = static_cast<float*>(call.lse.data))
      lse[head * call.lse.strides[0] + row * call.lse.strides[1]] =
          sinks != nullptr ? sinks[head] : -INFINITY;
  }
}

/// cuDNN describes packed rows as a padded batch, whose stride the starts then override.
Shape packed(const AttnfuzzCall& call, std::int64_t columns, std::int64_t head_stride,
             std::int64_t token_stride) {
  // The bound on rows may be loose, and cuDNN takes no sinks where it is 1.
  const std::int64_t rows = std::max(call.max_seqlen_q, call.sinks.data != nullptr ? 2 : 1);
  const std::int64_t heads = call.q.shape[1];
  return {{call.seqused_k.shape[0], heads, rows, columns},
          {std::max(heads * head_stride, rows * token_stride), head_stride, token_stride, 1}};
}

Shape paged(const AttnfuzzTensor& pool) {
  return {{pool.shape[0], pool.shape[2], pool.shape[1], pool.shape[3]},
          {pool.strides[0], pool.strides[2], pool.strides[1], pool.strides[3]}};
}

/// cuDNN has no empty tensors. If no request has a page, their lengths serve as a column of zeros.
AttnfuzzTensor table_of(const AttnfuzzCall& call) {
  if (call.block_table.shape[1] > 0) return call.block_table;
  return {call.seqused_k.data, 2, call.seqused_k.dtype, {call.seqused_k.shape[0], 1}, {1, 1}};
}

Configuration configuration_of(const AttnfuzzCall& call) {
  const AttnfuzzTensor table = table_of(call);
  Configuration c;
  c.bf16 = call.q.dtype.code == ATTNFUZZ_BFLOAT;
  c.q = packed(call, call.q.shape[2], call.q.strides[1], call.q.strides[0]);
  c.out = packed(call, call.out.shape[2], call.out.strides[1], call.out.strides[0]);
  if (call.lse.data != nullptr) c.lse = packed(call, 1, call.lse.strides[0], call.lse.strides[1]);
  c.k = paged(call.k);
  c.v = paged(call.v);
  c.table = {{table.shape[0], 1, table.shape[1], 1}, {table.strides[0], table.strides[0], 1, 1}};
  c.sinks = call.sinks.data != nullptr;
  c.top_left = call.top_left != 0;
  if (call.window_left >= 0) c.left_bound = std::min(call.window_left, INT_MAX - 1) + 1;
  if (call.window_right >= 0) c.right_bound = call.window_right;
  if (call.causal != 0) c.right_bound = 0;
  return c;
}

AttnfuzzStatus setup(const AttnfuzzCapacities* most, void** /*state*/, std::size_t* workspace_bytes,
                     AttnfuzzReason* /*reason*/) {
  *workspace_bytes = 4 * array_bytes(most->batch) + kCudnnWorkspace;
  return ATTNFUZZ_OK;
}

AttnfuzzStatus plan(void* /*state*/, const AttnfuzzCall* call, const AttnfuzzHostIndices* /*host*/,
                    AttnfuzzReason* reason) {
  if (call->block_table.data == nullptr || call->q.dtype.bits != 16)
    return attnfuzz_because(reason, ATTNFUZZ_REFUSED, "this adapter takes only paged fp16 and bf16");
  if (call->q.shape[0] == 0) return ATTNFUZZ_OK;
  try {
    const std::size_t needed = prepare(configuration_of(*call));
    if (needed <= kCudnnWorkspace) return ATTNFUZZ_OK;
    const std::string text = "cuDNN wants a workspace of " + std::to_string(needed) + " bytes";
    return attnfuzz_because(reason, ATTNFUZZ_OUT_OF_MEMORY, text.c_str());
  } catch (const Unsupported& why) {
    return attnfuzz_because(reason, ATTNFUZZ_REFUSED, why.what());
  }
}

AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  if (call->q.shape[0] == 0) return ATTNFUZZ_OK;
  const RowArrays rows = row_arrays(*call);
  auto* const stream = static_cast<cudaStream_t>(call->stream);
  fill_row_arrays<<<1, kThreads, 0, stream>>>(*call, rows);
  answer_requests_without_keys<<<call->seqused_k.shape[0], kThreads, 0, stream>>>(*call);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess)
    return attnfuzz_because(reason, ATTNFUZZ_FAILED, cudaGetErrorString(error));

  const Configuration configuration = configuration_of(*call);
  // cuDNN's part comes last, where an overrun leaves the buffer.
  const std::size_t unused = call->workspace_bytes - aligned(prepare(configuration));
  execute(configuration,
          {call->q.data, call->k.data, call->v.data, call->out.data, call->lse.data, table_of(*call).data,
           call->sinks.data, rows.lengths, call->seqused_k.data, rows.q, rows.out, rows.lse,
           call->softmax_scale, static_cast<char*>(call->workspace) + unused, call->stream});
  return ATTNFUZZ_OK;
}

constexpr AttnfuzzSubject kSubject{.abi_major = ATTNFUZZ_ABI_MAJOR,
                                   .abi_minor = ATTNFUZZ_ABI_MINOR,
                                   .name = "cudnn",
                                   .summary = "cuDNN's attention, with packed queries and paged keys",
                                   .device = ATTNFUZZ_CUDA,
                                   .contract = kContract,
                                   .setup = setup,
                                   .plan = plan,
                                   .run = run};

}  // namespace
}  // namespace cudnn_subject

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  return index == 0 ? &cudnn_subject::kSubject : nullptr;
}
