// The gated delta rule and KDA. docs/reference/delta-rule.md defines the function and the pool of states.
#pragma once

#include "attention.hpp"

namespace attnfuzz::kernels {

/// States are indexed by [slot, value head], and each is a contiguous [K, V] or [V, K].
template <class Void>
struct States {
  Void* data = nullptr;
  std::int64_t slot_stride = 0;
};

/// The host never dereferences these pointers, so a captured graph sees lengths and slots that change in
/// place.
struct DeltaArguments {
  enum class Gate { log, softplus, bounded };

  Dtype dtype = Dtype::bf16;  ///< The type of q, k, v and out.
  Dtype gate_dtype = Dtype::fp32;
  Dtype beta_dtype = Dtype::bf16;
  Dtype state_dtype = Dtype::fp32;
  int sequences = 0;
  int qk_heads = 0;
  int v_heads = 0;  ///< A multiple of qk_heads.
  int k_size = 0;
  int v_size = 0;

  /// [sequences + 1]. If it is null, every sequence has `length` tokens, and `page_stride` separates them.
  const std::int32_t* cu_seqlens = nullptr;
  int length = 0;
  Input q;
  Input k;
  Input v;
  Input g;
  Input beta;
  Output out;

  States<const void> initial_state;  ///< Null starts every sequence from zeros.
  States<void> final_state;          ///< It is optional, and may be the same memory.
  bool v_first = false;
  /// [sequences, max(drafts, 1)]. Null gives sequence n the slot n. A negative slot is none, and a sequence
  /// that starts from none is skipped.
  const std::int32_t* state_indices = nullptr;
  /// If this is not 0, a sequence starts from its column num_accepted[n] - 1, and the state after its token t
  /// goes to column t. It must have no more tokens than columns.
  int drafts = 0;
  const std::int32_t* num_accepted = nullptr;
  const std::uint8_t* has_initial_state = nullptr;  ///< [sequences], optional. With 0, it starts from zeros.

  bool channel_gate = false;  ///< g and dt_bias have k_size columns for each head.
  Gate gate = Gate::log;
  const float* a_log = nullptr;  ///< Unless the gate is `log`, these two are needed.
  const float* dt_bias = nullptr;
  float lower_bound = -5;
  bool l2norm = false;
  /// If this is not 0, beta becomes this times its sigmoid.
  float beta_sigmoid = 0;
  float scale = 1;
  void* stream = nullptr;  ///< A cudaStream_t.
};

#ifdef ATTNFUZZ_SIMT_CPU
inline namespace on_cpu {
#else
inline namespace on_cuda {
#endif

/// Takes one token at a time in fp32, for decodes and drafts. It accepts any types and strides, and keys up
/// to 256.
[[nodiscard]] Status delta_recurrent(const DeltaArguments& arguments);

/// Takes 16 tokens at a time on the tensor cores, for prompts. It accepts fp16 and bf16, sizes that are
/// multiples of 16 with keys up to 128, and no drafts. The rows of Q, K and V must be contiguous, and aligned
/// to 8 bytes.
[[nodiscard]] Status delta_chunked(const DeltaArguments& arguments);

}  // inline namespace
}  // namespace attnfuzz::kernels
