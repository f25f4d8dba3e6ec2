// What both kernels of the delta rule share: finding a block's head and its slots, and the activations.
#pragma once

#include <numbers>

#include "../src/common.hpp"
#include "attnfuzz/kernels/delta.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

constexpr float kLog2OfE = std::numbers::log2e_v<float>;

/// One value head of one sequence.
struct DeltaHead {
  int sequence;
  int head;
  int qk_head;
  int first_token;  ///< It is 0 unless the sequences are packed.
  int length;
  int64_t slot;  ///< The slot that it starts from. It is negative for a sequence that is skipped.
  bool is_new;
};

/// `index` counts the heads of all sequences. This reads no memory, so read_tables must follow.
SIMT_DEVICE DeltaHead name_head(const DeltaArguments& args, uint32_t index) {
  DeltaHead found{};
  found.sequence = static_cast<int>(index / static_cast<uint32_t>(args.v_heads));
  found.head = static_cast<int>(index % static_cast<uint32_t>(args.v_heads));
  found.qk_head = found.head / (args.v_heads / args.qk_heads);
  return found;
}

SIMT_DEVICE void read_tables(const DeltaArguments& args, DeltaHead& found) {
  const int sequence = found.sequence;
  found.first_token = args.cu_seqlens != nullptr ? args.cu_seqlens[sequence] : 0;
  found.length = args.cu_seqlens != nullptr ? args.cu_seqlens[sequence + 1] - found.first_token : args.length;
  const int column = args.drafts > 0 ? args.num_accepted[sequence] - 1 : 0;
  found.slot = args.state_indices != nullptr
                   ? args.state_indices[int64_t{sequence} * greater(args.drafts, 1) + column]
                   : sequence;
  found.is_new = args.initial_state.data == nullptr ||
                 (args.has_initial_state != nullptr && args.has_initial_state[sequence] == 0);
}

/// The offset of a token's row, in the head `of_head` of a tensor.
template <class Void>
SIMT_DEVICE int64_t row_of(const DeltaArguments& args, const Tensor<Void>& tensor, const DeltaHead& head,
                           int token, int of_head) {
  const int64_t start = args.cu_seqlens != nullptr ? 0 : head.sequence * tensor.page_stride;
  return start + offset_of(tensor, head.first_token + token, of_head);
}

/// The offset of a head's state in a slot.
template <class Void>
SIMT_DEVICE int64_t state_of(const DeltaArguments& args, const States<Void>& states, int64_t slot, int head) {
  return slot * states.slot_stride + int64_t{head} * args.k_size * args.v_size;
}

/// The offset of an element within a head's state.
SIMT_DEVICE int place_in_state(const DeltaArguments& args, int row, int column) {
  return args.v_first ? column * args.k_size + row : row * args.v_size + column;
}

SIMT_DEVICE float sigmoid(float x) { return 1 / (1 + simt::fast_exp2(-x * kLog2OfE)); }

/// Returns the logarithm of a decay, in base 2.
SIMT_DEVICE float activated_gate(const DeltaArguments& args, float g, int head, int channel) {
  if (args.gate == DeltaArguments::Gate::log) return g * kLog2OfE;
  const float rate = simt::fast_exp2(args.a_log[head] * kLog2OfE);
  const float x = g + args.dt_bias[args.channel_gate ? head * args.k_size + channel : head];
  if (args.gate == DeltaArguments::Gate::bounded) return args.lower_bound * sigmoid(rate * x) * kLog2OfE;
  // This form of the softplus cannot overflow.
  return -rate * (greater(x, 0.0F) * kLog2OfE + log2f(1 + simt::fast_exp2(-fabsf(x) * kLog2OfE)));
}

SIMT_DEVICE float activated_beta(const DeltaArguments& args, float beta) {
  return args.beta_sigmoid == 0 ? beta : args.beta_sigmoid * sigmoid(beta);
}

/// Returns the factor that normalises a Q or a K with this sum of squares.
SIMT_DEVICE float norm_factor(const DeltaArguments& args, float squares) {
  return args.l2norm ? simt::fast_rsqrt(squares + 1e-6F) : 1;
}

/// Checks the requirements of both kernels. The host cannot check the slots, which are on the device.
inline Status check(const DeltaArguments& args, int largest_key) {
  const auto refused = [](const char* reason) { return Status{Status::Code::refused, reason}; };
  if (is_fp8(args.dtype) || is_fp8(args.gate_dtype) || is_fp8(args.beta_dtype) || is_fp8(args.state_dtype))
    return refused("no tensor of the delta rule can be FP8");
  if (args.sequences < 0 || args.length < 0) return refused("sequences and length must not be negative");
  if (args.qk_heads < 1 || args.v_heads < 1 || args.v_heads % args.qk_heads != 0)
    return refused("v_heads must be a positive multiple of qk_heads");
  if (args.k_size < 1 || args.k_size > largest_key || args.v_size < 1 || args.v_size > 1024)
    return refused("k_size or v_size is beyond this kernel's limit");
  if (int64_t{args.sequences} * args.v_heads > (int64_t{1} << 32) / args.v_size)
    return refused("sequences * v_heads * v_size is above 2^32");
  if (args.gate != DeltaArguments::Gate::log && (args.a_log == nullptr || args.dt_bias == nullptr))
    return refused("an activated gate needs a_log and dt_bias");
  if (args.drafts < 0 || (args.drafts > 0 && (args.state_indices == nullptr || args.num_accepted == nullptr ||
                                              args.final_state.data == nullptr)))
    return refused("drafts need state_indices, num_accepted and final_state");
  return {};
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
