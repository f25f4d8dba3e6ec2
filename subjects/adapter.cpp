#include "subjects/adapter.hpp"

#include <algorithm>

namespace attnfuzz::subjects {
namespace {

#ifdef ATTNFUZZ_SIMT_CPU
constexpr AttnfuzzDevice kDevice = ATTNFUZZ_CPU;
#else
constexpr AttnfuzzDevice kDevice = ATTNFUZZ_CUDA;
#endif

kernels::Descale descale_of(const AttnfuzzTensor& tensor) {
  return {static_cast<const float*>(tensor.data), tensor.strides[0], tensor.strides[1]};
}

}  // namespace

kernels::Dtype kernel_dtype(AttnfuzzDtype type) {
  switch (type.code) {
    case ATTNFUZZ_BFLOAT: return kernels::Dtype::bf16;
    case ATTNFUZZ_E4M3: return kernels::Dtype::e4m3;
    case ATTNFUZZ_E5M2: return kernels::Dtype::e5m2;
    default: return type.bits == 16 ? kernels::Dtype::fp16 : kernels::Dtype::fp32;
  }
}

std::string work_limit(int mebi_units) {
  return kDevice == ATTNFUZZ_CPU ? R"(, "max_work": )" + std::to_string(std::int64_t{mebi_units} << 20) : "";
}

kernels::Arguments arguments_of(const AttnfuzzCall& call) {
  kernels::Arguments a;
  a.dtype = kernel_dtype(call.out.dtype);
  if (const kernels::Dtype type = kernel_dtype(call.q.dtype); type != a.dtype) a.q_dtype = type;
  if (const kernels::Dtype type = kernel_dtype(call.k.dtype); type != a.dtype) a.kv_dtype = type;
  a.batch = static_cast<int>(call.seqused_k.shape[0]);
  a.total_q = static_cast<int>(call.q.shape[0]);
  a.q_heads = static_cast<int>(call.q.shape[1]);
  a.kv_heads = static_cast<int>(call.v.shape[call.v.ndim - 2]);
  a.qk_size = static_cast<int>(call.q.shape[2]);
  a.v_size = static_cast<int>(call.out.shape[2]);
  a.q = tensor_of<const void>(call.q);
  a.k = tensor_of<const void>(call.k);
  a.v = tensor_of<const void>(call.v);
  a.out = tensor_of<void>(call.out);
  if (call.k.ndim == 5) {
    a.k_column_group = static_cast<int>(call.k.shape[4]);
    a.k_group_stride = call.k.strides[3];
  }
  a.q_descale = descale_of(call.q_descale);
  a.k_descale = descale_of(call.k_descale);
  a.v_descale = descale_of(call.v_descale);
  a.lse = {static_cast<float*>(call.lse.data), call.lse.strides[0], call.lse.strides[1]};

  a.cu_seqlens_q = indices_of(call.cu_seqlens_q);
  if (const AttnfuzzTensor& table = call.block_table; table.data != nullptr) {
    a.seqused_k = indices_of(call.seqused_k);
    a.block_table = {indices_of(table), table.strides[0], table.strides[1],
                     static_cast<int>(call.k.shape[1])};
  } else {
    a.cu_seqlens_k = indices_of(call.cu_seqlens_k);
  }
  a.max_seqlen_q = call.max_seqlen_q;
  a.max_seqlen_k = call.max_seqlen_k;

  a.softmax_scale = call.softmax_scale;
  a.causal = call.causal != 0;
  a.top_left = call.top_left != 0;
  a.window_left = call.window_left;
  a.window_right = call.window_right;
  a.chunk = call.chunk;
  const AttnfuzzTensor& tree = call.mask;
  a.tree_mask = {static_cast<const std::uint8_t*>(tree.data), tree.strides[0], tree.strides[2],
                 tree.strides[3]};
  a.softcap = call.softcap;
  a.temperature_len = call.temperature_len;
  const AttnfuzzTensor& slopes = call.alibi_slopes;
  a.alibi_slopes = {static_cast<const float*>(slopes.data), slopes.ndim == 2 ? slopes.strides[0] : 0};
  a.sinks = static_cast<const float*>(call.sinks.data);

  a.num_splits = call.num_splits;
  a.workspace = call.workspace;
  a.workspace_bytes = call.workspace_bytes;
  a.stream = call.stream;
  return a;
}

AttnfuzzStatus status_of(const kernels::Status& status, AttnfuzzReason* reason) {
  if (status.ok()) return ATTNFUZZ_OK;
  return attnfuzz_because(reason,
                          status.code == kernels::Status::Code::refused ? ATTNFUZZ_REFUSED : ATTNFUZZ_FAILED,
                          status.reason.c_str());
}

std::size_t workspace_for(const AttnfuzzCapacities& most, std::size_t (*size_of)(const kernels::Arguments&)) {
  kernels::Arguments sizes;
  sizes.total_q = most.total_q;
  sizes.q_heads = most.q_heads;
  sizes.v_size = most.v_size;
  sizes.max_seqlen_k = most.max_seqlen_k;
  const std::size_t when_it_chooses = size_of(sizes);
  sizes.num_splits = most.num_splits;
  return std::max(when_it_chooses, size_of(sizes));
}

std::string any_memory_contract(const std::string& features, const std::string& fields) {
  constexpr const char* kCommon = R"(
      "index_alignment": 4, "strided_lse": true, "nonpositive_scale": true, "any_unused_memory": true, )";
  return R"({"features": [)" + features + "]," + kCommon + fields + work_limit() + "}";
}

std::string paged_contract(const std::string& features, const std::string& fields) {
  return any_memory_contract(
      features,
      R"("page_sizes": {"multiple_of": 1}, "strided_table": true, "any_table_padding": true, )" + fields);
}

std::string contract(const std::string& more_features, const std::string& fields) {
  constexpr const char* kFeatures = R"(
      "causal", "top_left", "window", "right_window", "scale", "softcap", "temperature", "alibi",
      "alibi_per_request", "sinks", "gqa", "lse", "packed", "paged", "broadcast_kv", "graph", "expired_pages")";
  return paged_contract(kFeatures + (more_features.empty() ? "" : ", " + more_features), fields);
}

std::string tensor_core_contract(const std::string& more_features, const std::string& fields) {
  constexpr const char* kServing = R"(
      "cache_layouts": ["PSHD", "PHSD", "2PSHD", "P2SHD", "P2HSD", "PSH2D", "PHS2D"],
      "fp8_head_dims": {"multiple_of": 16, "max": 128},
      "apart": [["fp8_kv", "mla"], ["fp8_kv", "mla_absorbed"]], )";
  const std::string features = R"("v_head_size", "chunk", "tree", "descale_per_head", "mla")";
  return contract(features + (more_features.empty() ? "" : ", " + more_features),
                  std::string(kTensorCoreFields) + kServing + fields);
}

AttnfuzzSubject subject(const char* name, const char* summary, const std::string& contract,
                        decltype(AttnfuzzSubject::run) run) {
  return {.abi_major = ATTNFUZZ_ABI_MAJOR,
          .abi_minor = ATTNFUZZ_ABI_MINOR,
          .name = name,
          .summary = summary,
          .device = kDevice,
          .contract = contract.c_str(),
          .run = run};
}

}  // namespace attnfuzz::subjects
