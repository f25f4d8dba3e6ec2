#include <attnfuzz/kernels/delta.hpp>

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

/// This admits more heads in one call than an axis of a grid can count, even at the smallest size of 16.
constexpr int kWorkOnCpu = 400;

template <class Void>
kernels::Tensor<Void> batched(const AttnfuzzTensor& tensor) {
  return {tensor.data, tensor.strides[1], tensor.strides[2], tensor.ndim > 3 ? tensor.strides[3] : 0,
          tensor.strides[0]};
}

kernels::DeltaArguments delta_arguments(const AttnfuzzDelta& call) {
  const auto size = [](const AttnfuzzTensor& tensor, int axis) {
    return static_cast<int>(tensor.shape[axis]);
  };
  const AttnfuzzTensor& state = call.final_state.data != nullptr ? call.final_state : call.initial_state;
  return {.dtype = kernel_dtype(call.q.dtype),
          .gate_dtype = kernel_dtype(call.g.dtype),
          .beta_dtype = kernel_dtype(call.beta.dtype),
          .state_dtype = kernel_dtype(state.dtype),
          .sequences = call.cu_seqlens.data != nullptr ? size(call.cu_seqlens, 0) - 1 : size(call.q, 0),
          .qk_heads = size(call.q, 2),
          .v_heads = size(call.v, 2),
          .k_size = size(call.q, 3),
          .v_size = size(call.v, 3),
          .cu_seqlens = indices_of(call.cu_seqlens),
          .length = size(call.q, 1),
          .q = batched<const void>(call.q),
          .k = batched<const void>(call.k),
          .v = batched<const void>(call.v),
          .g = batched<const void>(call.g),
          .beta = batched<const void>(call.beta),
          .out = batched<void>(call.out),
          .initial_state = {call.initial_state.data, call.initial_state.strides[0]},
          .final_state = {call.final_state.data, call.final_state.strides[0]},
          .v_first = call.v_first != 0,
          .state_indices = indices_of(call.state_indices),
          .drafts = call.state_indices.ndim == 2 ? size(call.state_indices, 1) : 0,
          .num_accepted = indices_of(call.num_accepted),
          .has_initial_state = static_cast<const std::uint8_t*>(call.has_initial_state.data),
          .channel_gate = call.g.ndim == 4,
          .gate = static_cast<kernels::DeltaArguments::Gate>(call.gate),
          .a_log = static_cast<const float*>(call.a_log.data),
          .dt_bias = static_cast<const float*>(call.dt_bias.data),
          .lower_bound = call.lower_bound,
          .l2norm = call.l2norm != 0,
          .beta_sigmoid = static_cast<float>(call.beta_sigmoid * (1 + call.negative_eigenvalues)),
          .scale = call.scale,
          .stream = call.stream};
}

template <kernels::Status (*kKernel)(const kernels::DeltaArguments&)>
const AttnfuzzSubject* delta_subject(const char* name, const char* summary, const char* features,
                                     const char* fields) {
  static const std::string text = std::string(R"({"features": [
      "delta", "channel_gate", "softplus_gate", "bounded_gate", "growing_state", "l2norm", "beta_sigmoid",
      "negative_eigenvalues", "narrow_gate", "wide_beta", "narrow_state", "v_first", "state_pool", "pooled_prefill",
      "null_slots", "has_initial_state")") +
                                  features + R"(], "index_alignment": 4, )" + fields +
                                  work_limit(kWorkOnCpu) + "}";
  static const AttnfuzzSubject entry = [&] {
    AttnfuzzSubject made = subject(name, summary, text, nullptr);
    made.delta = [](const AttnfuzzDelta* call, AttnfuzzReason* reason) {
      return status_of(kKernel(delta_arguments(*call)), reason);
    };
    return made;
  }();
  return &entry;
}

}  // namespace

const AttnfuzzSubject* delta_recurrent() {
  return delta_subject<kernels::delta_recurrent>(
      "delta-recurrent", "the gated delta rule and KDA, one token at a time, on a pool of states with drafts",
      R"(, "drafts")",
      R"("algorithm": "recurrent", "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"multiple_of": 1, "max": 256},
      "alignment": 1, "strided_columns": true)");
}

const AttnfuzzSubject* delta_chunked() {
  return delta_subject<kernels::delta_chunked>(
      "delta-chunked", "the gated delta rule and KDA, in chunks of 16 tokens on the tensor cores", "",
      R"("algorithm": "chunked", "chunk_sizes": [16], "dtypes": ["fp16", "bf16"],
      "head_dims": {"multiple_of": 16, "max": 128}, "alignment": 8)");
}

}  // namespace attnfuzz::subjects
