// The gradients of attention over a ragged, packed batch. See docs/internals/kernels.md.
#pragma once

#include "attention.hpp"

namespace attnfuzz::kernels {

/// Tokens that belong to no request are neither read nor written, and neither are keys past `seqused_k`.
/// Every other element of dq, dk and dv is written. The outputs must not overlap each other or any input.
struct BackwardArguments {
  /// The forward call, whose `out` and `lse` are inputs here. Pages, FP8, descales and tree masks are
  /// refused. Its workspace must have `backward_workspace_size` bytes, which may hold anything.
  Arguments forward;
  int total_k = 0;  ///< At least cu_seqlens_k[batch].

  Input dout;             ///< [total_q, q_heads, v_size]. It has the type of `out`, as dq, dk and dv do.
  Lse<const float> dlse;  ///< [q_heads, total_q], optional.

  Output dq;                ///< [total_q, q_heads, qk_size]
  Output dk;                ///< [total_k, kv_heads, qk_size]
  Output dv;                ///< [total_k, kv_heads, v_size]
  float* dsinks = nullptr;  ///< [q_heads], optional. It gets zeros if the call has no sinks.

  /// Makes `backward` give the same bits on every run. Otherwise dq depends on the order of atomic additions.
  bool deterministic = false;
};

#ifdef ATTNFUZZ_SIMT_CPU
inline namespace on_cpu {
#else
inline namespace on_cuda {
#endif

/// The readable, slow kernel, which is always deterministic. It accepts fp16, bf16 and fp32 with any strides,
/// and heads up to 576 for QK and 512 for V.
[[nodiscard]] Status plain_backward(const BackwardArguments& arguments);

/// The tensor-core kernel. It accepts fp16 and bf16 with head sizes that are multiples of 8, up to 256, or up
/// to 128 on a GPU with less shared memory than Hopper. Columns must be contiguous, and pointers and other
/// strides must be multiples of 16 bytes.
[[nodiscard]] Status backward(const BackwardArguments& arguments);

/// Returns the bytes of workspace that both kernels need, in either mode. This depends only on total_q,
/// q_heads and qk_size, and never decreases as one of them grows.
std::size_t backward_workspace_size(const BackwardArguments& arguments);

}  // inline namespace
}  // namespace attnfuzz::kernels
