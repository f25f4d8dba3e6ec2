// Subjects that a Python interpreter runs.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "driver/options.hpp"
#include "harness/worker/worker.hpp"

namespace attnfuzz::driver {

/// An adapter in the Python package for a public kernel.
struct ReadySubject {
  const char* name;
  const char* target;
  const char* summary;
};

// clang-format off
inline constexpr std::array kReadySubjects{
    ReadySubject{"torch-cpu", "attnfuzz.ready.torch_attention:cpu", "PyTorch's scaled_dot_product_attention on the CPU"},
    ReadySubject{"torch-flash", "attnfuzz.ready.torch_attention:flash", "PyTorch's FlashAttention-2"},
    ReadySubject{"torch-cudnn", "attnfuzz.ready.torch_attention:cudnn", "PyTorch's cuDNN attention"},
    ReadySubject{"torch-efficient", "attnfuzz.ready.torch_attention:efficient", "PyTorch's memory-efficient attention"},
    ReadySubject{"torch-varlen", "attnfuzz.ready.torch_attention:varlen", "PyTorch's varlen_attn"},
    ReadySubject{"torch-flex", "attnfuzz.ready.torch_attention:flex", "PyTorch's FlexAttention, compiled"},
    ReadySubject{"torch-flex-blocks", "attnfuzz.ready.torch_block_sparse:flex", "The same with a BlockMask from lists of blocks"},
    ReadySubject{"jax-xla", "attnfuzz.ready.jax_attention:xla", "JAX's dot_product_attention through XLA"},
    ReadySubject{"jax-cudnn", "attnfuzz.ready.jax_attention:cudnn", "JAX's dot_product_attention through cuDNN"},
    ReadySubject{"onnxruntime-mha", "attnfuzz.ready.onnxruntime_attention:multi_head", "onnxruntime's MultiHeadAttention on the CPU"},
    ReadySubject{"onnxruntime-gqa", "attnfuzz.ready.onnxruntime_attention:group_query", "onnxruntime's GroupQueryAttention on the CPU"},
    ReadySubject{"onnxruntime-gqa-rotary", "attnfuzz.ready.onnxruntime_attention:group_query_rotary", "The same with rotary, and with the keys that it writes"},
    ReadySubject{"onnxruntime-attention", "attnfuzz.ready.onnxruntime_attention:standard", "ONNX's own Attention operator in onnxruntime, on the CPU"},
    ReadySubject{"onnxruntime-delta", "attnfuzz.ready.onnxruntime_delta:gated_delta_net", "onnxruntime's GatedDeltaNet on the CPU"},
    ReadySubject{"onnxruntime-linear", "attnfuzz.ready.onnxruntime_delta:linear_attention", "onnxruntime's LinearAttention with the gated delta rule, on the CPU"},
    ReadySubject{"sglang-decode", "attnfuzz.ready.sglang_triton:decode", "SGLang's Triton decode for one query head per KV head"},
    ReadySubject{"sglang-decode-grouped", "attnfuzz.ready.sglang_triton:decode_grouped", "SGLang's Triton decode for GQA and MQA"},
    ReadySubject{"sglang-decode-absorbed", "attnfuzz.ready.sglang_triton:decode_absorbed", "The same for absorbed MLA, 576/512"},
    ReadySubject{"sglang-decode-fp8", "attnfuzz.ready.sglang_triton:decode_fp8", "The same over an FP8 cache"},
    ReadySubject{"sglang-extend", "attnfuzz.ready.sglang_triton:extend", "SGLang's Triton extend: a cached prefix, and new keys apart"},
    ReadySubject{"sglang-extend-tree", "attnfuzz.ready.sglang_triton:extend_tree", "The same with draft trees"},
    ReadySubject{"sglang-extend-mla", "attnfuzz.ready.sglang_triton:extend_mla", "The same for MLA, 192/128"},
    ReadySubject{"sglang-extend-absorbed", "attnfuzz.ready.sglang_triton:extend_absorbed", "The same for absorbed MLA, 576/512"},
    ReadySubject{"sglang-extend-fp8", "attnfuzz.ready.sglang_triton:extend_fp8", "The same over an FP8 cache"},
    ReadySubject{"sglang-extend-unified", "attnfuzz.ready.sglang_triton:extend_unified", "SGLang's Triton extend for deterministic inference"},
    ReadySubject{"sglang-prefill", "attnfuzz.ready.sglang_triton:prefill", "SGLang's Triton prefill without a cache"},
    ReadySubject{"sglang-jax", "attnfuzz.ready.sglang_jax:ragged_paged", "sglang-jax's ragged paged attention, in Pallas's interpreter"},
    ReadySubject{"sglang-jax-v3", "attnfuzz.ready.sglang_jax:ragged_paged_v3", "Its third version, which the server calls"},
    ReadySubject{"vllm-flash-attn", "attnfuzz.ready.vllm_flash_attn:third", "vLLM's build of FlashAttention-3"},
    ReadySubject{"vllm-flash-attn-fp8", "attnfuzz.ready.vllm_flash_attn:fp8", "The same with Q, K and V in FP8"},
    ReadySubject{"vllm-flash-attn-mla", "attnfuzz.ready.vllm_flash_attn:mla", "The same for MLA, 192/128"},
    ReadySubject{"vllm-flash-attn-absorbed", "attnfuzz.ready.vllm_flash_attn:absorbed", "The same for absorbed MLA, 576/512"},
    ReadySubject{"vllm-triton", "attnfuzz.ready.vllm_triton:unified", "vLLM's Triton unified attention"},
    ReadySubject{"vllm-triton-tree", "attnfuzz.ready.vllm_triton:tree", "The same with draft trees"},
    ReadySubject{"vllm-triton-fp8", "attnfuzz.ready.vllm_triton_fp8:cache", "The same over an FP8 cache, with chunks"},
    ReadySubject{"vllm-triton-fp8-q", "attnfuzz.ready.vllm_triton_fp8:with_q", "The same with Q in FP8 too"},
    ReadySubject{"vllm-triton-scaled", "attnfuzz.ready.vllm_triton_scaled:per_token_head", "The same, and its cache writer, with a scale for each token and head"},
    ReadySubject{"vllm-merge", "attnfuzz.ready.vllm_merge:in_triton", "vLLM's Triton merge of two partial results"},
    ReadySubject{"vllm-splitter", "attnfuzz.ready.vllm_splitter:split", "vLLM's split of a batch into decodes and prefills"},
    ReadySubject{"flashinfer-prefill", "attnfuzz.ready.flashinfer_paged:Prefill", "FlashInfer's paged prefill"},
    ReadySubject{"flashinfer-decode", "attnfuzz.ready.flashinfer_paged:Decode", "FlashInfer's paged decode"},
    ReadySubject{"fla-chunk-delta", "attnfuzz.ready.fla_delta:chunk_delta", "flash-linear-attention's chunked gated delta rule"},
    ReadySubject{"fla-chunk-kda", "attnfuzz.ready.fla_delta:chunk_channels", "Its chunked KDA"},
    ReadySubject{"fla-recurrent-delta", "attnfuzz.ready.fla_delta:recurrent_delta", "Its recurrent gated delta rule"},
    ReadySubject{"fla-recurrent-kda", "attnfuzz.ready.fla_delta:recurrent_channels", "Its recurrent KDA"},
    ReadySubject{"sglang-chunk-delta", "attnfuzz.ready.sglang_delta:chunk_delta", "SGLang's chunked gated delta rule, on a pool of states"},
    ReadySubject{"sglang-chunk-kda", "attnfuzz.ready.sglang_delta:chunk_channels", "Its chunked KDA"},
    ReadySubject{"sglang-recurrent-delta", "attnfuzz.ready.sglang_delta:recurrent_delta", "Its recurrent gated delta rule"},
    ReadySubject{"vllm-chunk-delta", "attnfuzz.ready.vllm_delta:chunk_delta", "vLLM's chunked gated delta rule"},
    ReadySubject{"vllm-chunk-kda", "attnfuzz.ready.vllm_delta:chunk_channels", "Its chunked KDA"},
    ReadySubject{"vllm-recurrent-delta", "attnfuzz.ready.vllm_delta:recurrent_delta", "Its recurrent gated delta rule, on a pool of states with drafts"},
    ReadySubject{"vllm-gating-delta", "attnfuzz.ready.vllm_delta:gating", "The same with the activations inside, for the gated delta rule and KDA"},
};
// clang-format on

/// Returns what a worker must load, if the word is a ready name, FILE.py[:NAME], MODULE:NAME or FILE.pkl.
std::optional<std::string> python_target(const std::string& word);

/// Returns the command that starts a Python worker. `has_gpu` decides --device auto. Throws an Error if this
/// build has no Python package.
Command python_worker(const Options& options, const Calling& calling, bool has_gpu);

/// Returns --layout, --bind, --set and --backward for a printed command, each with a space before it.
std::string calling_flags(const Calling& calling);

}  // namespace attnfuzz::driver
