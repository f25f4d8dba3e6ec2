// The C functions through which the benchmarks call the kernels.
#include <cmath>
#include <cstdio>

#include "attnfuzz/kernels/backward.hpp"
#include "attnfuzz/kernels/delta.hpp"
#include "attnfuzz/kernels/mixed.hpp"
#include "attnfuzz/kernels/serving.hpp"

namespace kernels = attnfuzz::kernels;

namespace {

/// Each function below returns 0, or prints the reason and returns 1.
int code_of(const kernels::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.reason.c_str());
  return status.ok() ? 0 : 1;
}

}  // namespace

/// Causal bf16 attention over contiguous Q and pools of [pages, page_size, kv_heads, head_size].
struct BenchCall {
  const void* q;
  const void* k;
  const void* v;
  void* out;
  const std::int32_t* cu_seqlens_q;
  const std::int32_t* seqused_k;
  const std::int32_t* block_table;
  const float* slopes;
  const std::int32_t* host_cu_seqlens_q;
  const std::int32_t* host_seqused_k;
  void* workspace;
  void* stream;
  std::int64_t workspace_bytes;
  int batch, total_q, max_q_len, max_kv_len, q_heads, kv_heads, head_size, v_size, page_size, table_width;
  int temperature_len, portable;
  float softcap;
  const float* descale;  ///< If not null, K and V are e4m3, and this is the descale of both.
};

/// Runs the call through the planner, which sends a batch of only decodes or only prefills to one kernel.
extern "C" [[gnu::visibility("default")]] int attnfuzz_bench_run(const BenchCall* call) {
  const std::int64_t size = call->head_size;
  const std::int64_t kv_token = call->kv_heads * size;
  const kernels::Arguments arguments{
      .batch = call->batch,
      .q_heads = call->q_heads,
      .kv_heads = call->kv_heads,
      .qk_size = call->head_size,
      .v_size = call->v_size,
      .q = {call->q, call->q_heads * size, size},
      .k = {call->k, kv_token, size, 1, call->page_size * kv_token},
      .v = {call->v, kv_token, size, 1, call->page_size * kv_token},
      .out = {call->out, std::int64_t{call->q_heads} * call->v_size, call->v_size},
      .cu_seqlens_q = call->cu_seqlens_q,
      .seqused_k = call->seqused_k,
      .block_table = {call->block_table, call->table_width, 1, call->page_size},
      .total_q = call->total_q,
      .max_seqlen_q = call->max_q_len,
      .max_seqlen_k = call->max_kv_len,
      .softmax_scale = 1 / std::sqrt(static_cast<float>(size)),
      .causal = true,
      .softcap = call->softcap,
      .temperature_len = call->temperature_len,
      .alibi_slopes = {call->slopes},
      .workspace = call->workspace,
      .workspace_bytes = static_cast<std::size_t>(call->workspace_bytes),
      .stream = call->stream,
      .hopper = true,
      .portable = call->portable != 0,
      .kv_dtype = call->descale != nullptr ? kernels::Dtype::e4m3 : kernels::Dtype::bf16,
      .k_descale = {call->descale},
      .v_descale = {call->descale},
  };
  const auto batch = static_cast<std::size_t>(call->batch);
  const auto plan = kernels::plan_mixed({call->host_cu_seqlens_q, batch + 1}, {call->host_seqused_k, batch},
                                        {.threshold = 4});
  const kernels::Status status = plan.status.ok() ? kernels::mixed(arguments, plan.value) : plan.status;
  return code_of(status);
}

/// Absorbed MLA with a list of keys for each row. All tensors are contiguous, and the lengths are equal.
struct BenchSparse {
  const void* q;
  const void* kv;
  void* out;
  float* lse;
  float* max_logits;
  const std::int32_t* indices;
  const std::int32_t* cu_seqlens_q;
  const std::int32_t* cu_seqlens_k;
  void* stream;
  int batch, q_len, kv_len, heads, width;
  int page_size;  ///< If it is 0, the keys are packed bf16. Otherwise they have 656 bytes each.
};

extern "C" [[gnu::visibility("default")]] int attnfuzz_bench_sparse(const BenchSparse* call) {
  using kernels::Scaling;
  constexpr std::int64_t kSize = 576;
  constexpr std::int64_t kVSize = 512;
  const bool is_scaled = call->page_size != 0;
  const std::int64_t key_stride = is_scaled ? 656 : kSize;
  const kernels::Input kv{call->kv, key_stride, key_stride, 1, call->page_size * key_stride};
  return code_of(kernels::serve({
      .attention = {.batch = call->batch,
                    .q_heads = call->heads,
                    .kv_heads = 1,
                    .qk_size = kSize,
                    .v_size = kVSize,
                    .q = {call->q, call->heads * kSize, kSize},
                    .k = kv,
                    .v = kv,
                    .out = {call->out, call->heads * kVSize, kVSize},
                    .lse = {call->lse, 1, call->heads},
                    .cu_seqlens_q = call->cu_seqlens_q,
                    .cu_seqlens_k = call->cu_seqlens_k,
                    .block_table = {.page_size = call->page_size},
                    .total_q = call->batch * call->q_len,
                    .max_seqlen_q = call->q_len,
                    .max_seqlen_k = call->kv_len,
                    .softmax_scale = 1 / std::sqrt(float{kSize}),
                    .stream = call->stream},
      .max_logits = {call->max_logits, 1, call->heads},
      .lists = {.indices = call->indices,
                .width = call->width,
                .slots = std::int64_t{call->batch} * call->kv_len},
      .scaling = {.is_on = is_scaled,
                  .code = Scaling::Code::e4m3,
                  .block = 128,
                  .place = Scaling::Place::after_codes,
                  .wide_columns = kSize - kVSize,
                  .powers_of_two = true,
                  .is_v_in_k = true},
  }));
}

/// The gradients of causal bf16 attention over contiguous, packed requests of equal lengths.
struct BenchBackward {
  const void* q;
  const void* k;
  const void* v;
  void* out;
  float* lse;
  const void* dout;
  void* dq;
  void* dk;
  void* dv;
  const std::int32_t* cu_seqlens_q;
  const std::int32_t* cu_seqlens_k;
  void* workspace;
  void* stream;
  std::int64_t workspace_bytes;
  int batch, q_len, kv_len, q_heads, kv_heads, head_size, deterministic;
};

extern "C" [[gnu::visibility("default")]] int attnfuzz_bench_backward(const BenchBackward* call) {
  const std::int64_t size = call->head_size;
  const std::int64_t q_token = call->q_heads * size;
  const std::int64_t kv_token = call->kv_heads * size;
  const int total_q = call->batch * call->q_len;
  const kernels::Status status = kernels::backward({
      .forward = {.batch = call->batch,
                  .q_heads = call->q_heads,
                  .kv_heads = call->kv_heads,
                  .qk_size = call->head_size,
                  .v_size = call->head_size,
                  .q = {call->q, q_token, size},
                  .k = {call->k, kv_token, size},
                  .v = {call->v, kv_token, size},
                  .out = {call->out, q_token, size},
                  .lse = {call->lse, total_q},
                  .cu_seqlens_q = call->cu_seqlens_q,
                  .cu_seqlens_k = call->cu_seqlens_k,
                  .total_q = total_q,
                  .max_seqlen_q = call->q_len,
                  .max_seqlen_k = call->kv_len,
                  .softmax_scale = 1 / std::sqrt(static_cast<float>(size)),
                  .causal = true,
                  .workspace = call->workspace,
                  .workspace_bytes = static_cast<std::size_t>(call->workspace_bytes),
                  .stream = call->stream},
      .total_k = call->batch * call->kv_len,
      .dout = {call->dout, q_token, size},
      .dq = {call->dq, q_token, size},
      .dk = {call->dk, kv_token, size},
      .dv = {call->dv, kv_token, size},
      .deterministic = call->deterministic != 0,
  });
  return code_of(status);
}

/// The delta rule on contiguous bf16 tensors with normalised Q and K, and with fp32 gates and states.
struct BenchDelta {
  const void* q;
  const void* k;
  const void* v;
  const void* g;
  const void* beta;
  void* out;
  const void* initial_state;
  void* final_state;
  void* stream;
  int batch, length, qk_heads, v_heads, size, channel_gate, v_first;
};

/// A length of 1 runs the recurrent kernel, and any other the chunked one.
extern "C" [[gnu::visibility("default")]] int attnfuzz_bench_delta(const BenchDelta* call) {
  const auto dense = [&]<class Void>(Void* data, std::int64_t heads, std::int64_t columns) {
    return kernels::Tensor<Void>{data, heads * columns, columns, 1, call->length * heads * columns};
  };
  const std::int64_t state = std::int64_t{call->v_heads} * call->size * call->size;
  const kernels::DeltaArguments arguments{
      .sequences = call->batch,
      .qk_heads = call->qk_heads,
      .v_heads = call->v_heads,
      .k_size = call->size,
      .v_size = call->size,
      .length = call->length,
      .q = dense(call->q, call->qk_heads, call->size),
      .k = dense(call->k, call->qk_heads, call->size),
      .v = dense(call->v, call->v_heads, call->size),
      .g = dense(call->g, call->v_heads, call->channel_gate != 0 ? call->size : 1),
      .beta = dense(call->beta, call->v_heads, 1),
      .out = dense(call->out, call->v_heads, call->size),
      .initial_state = {call->initial_state, state},
      .final_state = {call->final_state, state},
      .v_first = call->v_first != 0,
      .channel_gate = call->channel_gate != 0,
      .l2norm = true,
      .scale = 1 / std::sqrt(static_cast<float>(call->size)),
      .stream = call->stream,
  };
  const kernels::Status status =
      call->length == 1 ? kernels::delta_recurrent(arguments) : kernels::delta_chunked(arguments);
  return code_of(status);
}
