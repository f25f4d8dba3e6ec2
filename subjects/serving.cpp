#include <attnfuzz/kernels/serving.hpp>

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

kernels::KeyLists lists_of(const AttnfuzzCall& call) {
  const AttnfuzzTensor& indices = call.indices;
  if (indices.ndim == 0) return {};
  return {indices_of(indices),
          indices_of(call.topk_length),
          static_cast<int>(indices.shape[indices.ndim - 1]),
          indices.ndim == 3 ? static_cast<int>(indices.shape[1]) : 0,
          call.block_rows,
          call.block_keys,
          call.k.shape[0] * call.k.shape[1]};
}

kernels::Scaling scaling_of(const AttnfuzzCall& call) {
  using kernels::Scaling;
  const AttnfuzzScaled& format = call.scaled;
  return {format.name != nullptr,
          static_cast<Scaling::Code>(format.code),
          format.block,
          static_cast<Scaling::Scale>(format.scale),
          static_cast<Scaling::Place>(format.place),
          format.wide_columns,
          format.powers_of_two != 0,
          call.v.data == call.k.data,
          tensor_of<const void>(call.k_scale),
          tensor_of<const void>(call.v_scale)};
}

/// arguments_of() reads the shapes of the form thd.
void make_dense(const AttnfuzzCall& call, kernels::ServingArguments& serving) {
  kernels::Arguments& a = serving.attention;
  serving.is_dense = true;
  a.total_q = static_cast<int>(call.q.shape[0] * call.q.shape[1]);
  a.q_heads = static_cast<int>(call.q.shape[2]);
  a.qk_size = static_cast<int>(call.q.shape[3]);
  a.v_size = static_cast<int>(call.out.shape[3]);
  a.seqused_k = indices_of(call.seqused_k);
  a.lse = {a.lse.data, call.lse.strides[1], call.lse.strides[2]};
  serving.lse_request_stride = call.lse.strides[0];
}

template <bool kSinksInLse, bool kPortable = true>
AttnfuzzStatus run_serving(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  const AttnfuzzTensor& maxima = call->max_logits;
  kernels::ServingArguments a{
      .attention = arguments_of(*call),
      .sinks_in_lse = kSinksInLse,
      .max_logits = {static_cast<float*>(maxima.data), maxima.strides[0], maxima.strides[1]},
      .lists = lists_of(*call),
      .scaling = scaling_of(*call),
      .k_new = tensor_of<const void>(call->k_new),
      .v_new = tensor_of<const void>(call->v_new),
      .rotary = {call->rotary_cos.data, call->rotary_sin.data,
                 2 * static_cast<int>(call->rotary_cos.shape[1]), call->rotary_interleaved != 0},
      .cache_batch_idx = indices_of(call->cache_batch_idx),
      .cache_leftpad = indices_of(call->cache_leftpad)};
  a.attention.portable = kPortable;
  if (call->q.ndim == 4) make_dense(*call, a);
  return status_of(kernels::serve(a), reason);
}

std::string serving_contract(const std::string& features, const std::string& fields) {
  constexpr const char* kFeatures =
      R"("scale", "softcap", "sinks", "gqa", "lse", "packed", "paged", "v_head_size", "graph", )";
  constexpr const char* kFields = R"(
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "alignment": 1,
      "bitwise": ["page_order", "layout", "batch"], )";
  return paged_contract(kFeatures + features, kFields + fields);
}

constexpr const char* kMasks = R"("causal", "window", "right_window", "chunk", )";
constexpr const char* kFormats = R"(
      "scaled_formats": ["int8", "int8_inline", "fp8", "fp8_inline", "mxfp8", "mxfp4", "nvfp4", "nvfp4_interleaved",
                         "q8_0", "q4_0", "flashmla_656", "flashmla_584", "flashmla_528"], )";

}  // namespace

const AttnfuzzSubject* sparse() {
  static const std::string text = serving_contract(
      R"("list_gaps", "list_repeats", "topk_length_per_row", "max_logits", "mla_absorbed", "descale_per_request",
         "descale_per_head", "spare_tokens")",
      kFormats + std::string(R"("always": ["key_lists"], "any_invalid_index": true, "sinks_in_lse": false)"));
  static const AttnfuzzSubject entry =
      subject("sparse", "a list of keys for each row, over any cache", text, run_serving<false>);
  return &entry;
}

const AttnfuzzSubject* sparse_mla() {
  static const std::string text = paged_contract(
      R"("scale", "softcap", "sinks", "gqa", "lse", "packed", "paged", "graph", "causal", "window", "list_gaps",
         "list_repeats", "topk_length_per_row", "max_logits", "spare_tokens")",
      R"("dtypes": ["fp16", "bf16"], "head_dims": [576], "always": ["key_lists", "mla_absorbed"],
         "scaled_formats": ["flashmla_656"], "any_invalid_index": true, "sinks_in_lse": false,
         "apart": [["paged", "causal"], ["paged", "window"]], "without": ["fused_kv"],
         "bitwise": ["page_order", "batch"])");
  static const AttnfuzzSubject entry =
      subject("sparse-mla", "sparse for absorbed MLA, which has a tensor-core kernel on Hopper", text,
              run_serving<false, /*kPortable=*/false>);
  return &entry;
}

const AttnfuzzSubject* block_sparse() {
  static const std::string text = serving_contract(
      kMasks + std::string(R"("top_left", "list_gaps", "topk_length_per_row")"),
      R"("always": ["block_lists"], "list_blocks": [[16, 16], [1, 8], [4, 64], [3, 5]], "any_invalid_index": true)");
  static const AttnfuzzSubject entry =
      subject("block-sparse", "a list of blocks of keys for each block of rows", text, run_serving<true>);
  return &entry;
}

const AttnfuzzSubject* kvcache() {
  static const std::string text = serving_contract(
      kMasks + std::string(R"("rotary_interleaved", "partial_rotary", "cache_batch_idx", "cache_leftpad")"),
      kFormats +
          std::string(R"("form": "bshd", "lengths": [], "cache_layouts": ["PHSD", "P2HSD", "PSH2D"])"));
  static const AttnfuzzSubject entry =
      subject("kvcache", "appends to a dense or paged cache, with rotary or scales", text, run_serving<true>);
  return &entry;
}

}  // namespace attnfuzz::subjects
