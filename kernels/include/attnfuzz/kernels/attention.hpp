// Attention over a ragged batch, with the arguments of flash_attn_varlen_func. See docs/internals/kernels.md.
//
// Link attnfuzz::kernels_cuda, and pass device pointers; or link attnfuzz::kernels_cpu, which runs the same
// source on the calling thread, and pass host pointers. The latter target defines ATTNFUZZ_SIMT_CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace attnfuzz::kernels {

/// The last two are OCP's FP8, for inputs only. e4m3 is the form without infinity, also called e4m3fn.
enum class Dtype { fp16, bf16, fp32, e4m3, e5m2 };

/// A tensor indexed by [page, token, head, column]. Strides count elements, and an input's may be 0.
template <class Void>
struct Tensor {
  Void* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t column_stride = 1;
  std::int64_t page_stride = 0;  ///< Only for paged K and V, where `token_stride` steps within a page.
};
using Input = Tensor<const void>;
using Output = Tensor<void>;

/// Natural logarithms of the softmax denominators, indexed by [head, token]; -inf with no key and no sink.
template <class Float>
struct Lse {
  Float* data = nullptr;
  std::int64_t head_stride = 0;
  std::int64_t token_stride = 1;
};

/// Key j of request b is slot j % page_size of page data[b * request_stride + j / page_size * entry_stride].
struct BlockTable {
  const std::int32_t* data = nullptr;
  std::int64_t request_stride = 0;
  std::int64_t entry_stride = 1;
  int page_size = 0;  ///< 0 means that K and V are packed.
};

/// Head h of request b has the slope data[b * request_stride + h * head_stride].
struct AlibiSlopes {
  const float* data = nullptr;      ///< Null is off.
  std::int64_t request_stride = 0;  ///< 0 gives every request the same slopes.
  std::int64_t head_stride = 1;
};

/// KV head h of request b has the factor data[b * request_stride + h * head_stride].
struct Descale {
  const float* data = nullptr;  ///< Null is 1.
  std::int64_t request_stride = 0;
  std::int64_t head_stride = 0;
};

/// Row i of request b sees key j unless data[b * request_stride + i * row_stride + j * key_stride] is 0.
struct TreeMask {
  const std::uint8_t* data = nullptr;  ///< Null is off.
  std::int64_t request_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t key_stride = 1;
};

/// The host never dereferences these pointers, so a captured graph sees lengths and tables that change in
/// place. Later versions add members only at the end, with defaults that leave the result unchanged.
struct Arguments {
  Dtype dtype = Dtype::bf16;  ///< The type of out, and by default of q, k and v.
  int batch = 0;
  int q_heads = 0;
  int kv_heads = 0;
  int qk_size = 0;
  int v_size = 0;

  Input q;         ///< [total_q, q_heads, qk_size]
  Input k;         ///< [tokens, kv_heads, qk_size] or [pages, page_size, kv_heads, qk_size]
  Input v;         ///< Like k, with v_size columns.
  Output out;      ///< [total_q, q_heads, v_size]. Rows from cu_seqlens_q[batch] on are left alone.
  Lse<float> lse;  ///< [q_heads, total_q], optional.

  const std::int32_t* cu_seqlens_q = nullptr;  ///< [batch + 1]
  const std::int32_t* cu_seqlens_k = nullptr;  ///< [batch + 1]. Paged K and V may give seqused_k instead.
  const std::int32_t* seqused_k = nullptr;     ///< [batch]. If given, these are the numbers of keys.
  BlockTable block_table;
  int total_q = 0;       ///< At least cu_seqlens_q[batch].
  int max_seqlen_q = 0;  ///< At least every request's number of rows.
  int max_seqlen_k = 0;  ///< At least every request's number of keys. If 0, K and V may be null.

  float softmax_scale = 1;  ///< Any finite value; usually 1 / sqrt(qk_size).
  bool causal = false;
  /// Row i has position i instead of kv_len - q_len + i: in the mask, the window, ALiBi and the temperature.
  bool top_left = false;
  int window_left = -1;     ///< Keys seen before the row's position; negative is no limit.
  int window_right = -1;    ///< Keys seen after it; negative is no limit. `causal` makes it 0.
  float softcap = 0;        ///< 0 is off.
  int temperature_len = 0;  ///< xAI's temperature length. 0 or less is off, and 1 is refused.
  AlibiSlopes alibi_slopes;
  const float* sinks = nullptr;  ///< [q_heads], optional.

  float dropout_p = 0;             ///< Refused unless 0.
  bool return_attn_probs = false;  ///< Refused if set.

  /// The number of splits of each request's keys in `decode`; 0 lets it choose. No other kernel splits.
  int num_splits = 0;
  /// Makes a request's output bits independent of the rest of the batch and of the upper bounds above.
  /// `plain` and `prefill` always behave that way.
  bool batch_invariant = false;

  /// Scratch memory for `decode`. It must be 16-byte aligned, and may hold anything. `prefill` uses it only
  /// if `hopper` is set. Calls that may run at the same time need separate workspaces.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;  ///< A cudaStream_t. The CPU back end ignores it.

  /// Lets the sm_90 prefill kernel use 8 bytes of the workspace as a counter, to balance tiles over blocks.
  bool hopper = false;
  /// Stops a call from using the kernels for sm_90, so that all GPUs run the same code.
  bool portable = false;

  std::optional<Dtype> kv_dtype;  ///< The type of k and v, or `dtype` if unset.
  std::optional<Dtype> q_dtype;   ///< The type of q, or `dtype` if unset. Only `plain` allows another.
  Descale q_descale;              ///< Multiplies the dot products, before the cap.
  Descale k_descale;              ///< Likewise.
  Descale v_descale;              ///< Multiplies the output.

  /// A row at position p sees only keys j with floor(j / chunk) == floor(p / chunk). 0 is off.
  int chunk = 0;
  /// If set, it replaces `causal`, but windows and chunks still apply. Entries past a request's lengths are
  /// not read. Keys that only this mask hides may still be read, so they must be finite.
  TreeMask tree_mask;

  /// Unless this is 0, column c of K lies at c / k_column_group * k_group_stride + c % k_column_group *
  /// k.column_stride, as in a cache of [pages, heads, qk_size / x, page_size, x]. Only `plain` takes it.
  int k_column_group = 0;
  std::int64_t k_group_stride = 0;
};

/// Attention over one part of the keys. A row whose LSE is infinite is empty, and its output is not read.
struct Partial {
  Input out;
  Lse<const float> lse;
};

struct MergeArguments {
  Dtype dtype = Dtype::bf16;          ///< The type of `out`.
  Dtype partial_dtype = Dtype::bf16;  ///< The type of a.out and b.out: `dtype` or fp32.
  int tokens = 0;
  int heads = 0;
  int v_size = 0;
  Partial a;
  Partial b;
  Output out;      ///< Neither this nor `lse` may overlap the parts.
  Lse<float> lse;  ///< Optional.
  void* stream = nullptr;
};

struct Status {
  enum class Code {
    ok,
    refused,        ///< The arguments are invalid or not supported. Nothing was launched.
    launch_failed,  ///< The device rejected a launch.
  };
  Code code = Code::ok;
  std::string reason;

  bool ok() const { return code == Code::ok; }
};

// Each build has its own namespace, so a program that links both cannot call one in place of the other.
#ifdef ATTNFUZZ_SIMT_CPU
inline namespace on_cpu {
#else
inline namespace on_cuda {
#endif

/// The readable, slow kernel. It accepts any types and strides, and heads up to 576 for QK and 512 for V.
[[nodiscard]] Status plain(const Arguments& arguments);

/// The tensor-core kernel for many rows per request. It accepts fp16 and bf16 with head sizes that are
/// multiples of 8, up to 256, or FP8 K and V with multiples of 16 up to 128. Columns
/// must be contiguous, and pointers and other strides must be multiples of 16 bytes.
[[nodiscard]] Status prefill(const Arguments& arguments);

/// The tensor-core kernel for few rows per request, which splits the keys over blocks. It accepts what
/// `prefill` accepts and, without FP8, head sizes up to 576 for QK and 512 for V.
[[nodiscard]] Status decode(const Arguments& arguments);

/// Returns the bytes of workspace that `decode` needs. This depends only on total_q, q_heads, v_size,
/// max_seqlen_k, num_splits and batch_invariant. It never decreases as a size or a nonzero num_splits grows,
/// so the result for the largest sizes is enough for every smaller call.
std::size_t workspace_size(const Arguments& arguments);

/// Joins attention over two disjoint sets of keys into attention over both.
[[nodiscard]] Status merge(const MergeArguments& arguments);

}  // inline namespace
}  // namespace attnfuzz::kernels
