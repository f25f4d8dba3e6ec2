#include <attnfuzz/kernels/backward.hpp>

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

template <class Void>
kernels::Tensor<Void> packed_tensor(const AttnfuzzTensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

template <kernels::Status (*kKernel)(const kernels::BackwardArguments&)>
AttnfuzzStatus run_backward(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  kernels::BackwardArguments a;
  a.forward = arguments_of(*call);
  a.total_k = static_cast<int>(call->k.shape[0]);
  a.dout = packed_tensor<const void>(call->dout);
  a.dlse = {static_cast<const float*>(call->dlse.data), call->dlse.strides[0], call->dlse.strides[1]};
  a.dq = packed_tensor<void>(call->dq);
  a.dk = packed_tensor<void>(call->dk);
  a.dv = packed_tensor<void>(call->dv);
  a.dsinks = static_cast<float*>(call->dsinks.data);
  a.deterministic = call->deterministic != 0;
  return status_of(kKernel(a), reason);
}

AttnfuzzStatus set_up_backward(const AttnfuzzCapacities* most, void** /*state*/, std::size_t* workspace_bytes,
                               AttnfuzzReason* /*reason*/) {
  kernels::BackwardArguments sizes;
  sizes.forward.batch = most->batch;
  sizes.forward.total_q = most->total_q;
  sizes.forward.q_heads = most->q_heads;
  sizes.forward.kv_heads = most->kv_heads;
  sizes.forward.qk_size = most->qk_size;
  sizes.forward.v_size = most->v_size;
  sizes.forward.max_seqlen_q = most->max_seqlen_q;
  sizes.forward.max_seqlen_k = most->max_seqlen_k;
  sizes.total_k = most->total_k;
  *workspace_bytes = kernels::backward_workspace_size(sizes);
  return ATTNFUZZ_OK;
}

std::string backward_contract(const std::string& fields) {
  constexpr const char* kFeatures = R"(
      "causal", "top_left", "window", "right_window", "scale", "softcap", "temperature", "alibi",
      "alibi_per_request", "sinks", "gqa", "lse", "packed", "broadcast_kv", "v_head_size", "chunk", "spare_tokens")";
  return any_memory_contract(kFeatures, fields + R"(
      "backward": {"features": ["strided_dout", "broadcast_dout", "strided_gradients", "dlse", "deterministic"]})");
}

AttnfuzzSubject with_backward_setup(AttnfuzzSubject entry) {
  entry.setup = set_up_backward;
  return entry;
}

}  // namespace

const AttnfuzzSubject* plain_backward() {
  static const std::string text = backward_contract(R"(
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "alignment": 1, "strided_columns": true,)");
  static const AttnfuzzSubject entry = with_backward_setup(
      subject("plain-backward", "the readable backward pass: any type, head size and strides", text,
              run_backward<kernels::plain_backward>));
  return &entry;
}

const AttnfuzzSubject* backward() {
  static const std::string text =
      backward_contract(R"("dtypes": ["fp16", "bf16"], "head_dims": {"multiple_of": 8, "max": 128}, )");
  static const AttnfuzzSubject entry = with_backward_setup(
      subject("backward", "the backward pass on tensor cores", text, run_backward<kernels::backward>));
  return &entry;
}

}  // namespace attnfuzz::subjects
