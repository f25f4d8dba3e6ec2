// Makes the kernel a subject. Like the kernel, this file is compiled once for each device.
#include <attnfuzz/subject.h>

#include "kernel.hpp"

namespace {

constexpr const char* kContract = R"({
  "dtypes": ["bf16"], "head_dims": [64], "features": ["packed", "causal", "gqa", "scale"],
  "max_work": 67108864
})";

mine::Tensor tensor_of(const AttnfuzzTensor& tensor) {
  return {static_cast<mine::simt::BFloat16*>(tensor.data), tensor.strides[0], tensor.strides[1]};
}

AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  if (call->q.dtype.code != ATTNFUZZ_BFLOAT || call->q.shape[2] != mine::kHeadSize || call->k.ndim != 3)
    return attnfuzz_because(reason, ATTNFUZZ_REFUSED, "only packed bf16 heads of 64");
  const mine::Arguments args{.q = tensor_of(call->q),
                             .k = tensor_of(call->k),
                             .v = tensor_of(call->v),
                             .out = tensor_of(call->out),
                             .q_starts = static_cast<const int32_t*>(call->cu_seqlens_q.data),
                             .k_starts = static_cast<const int32_t*>(call->cu_seqlens_k.data),
                             .batch = static_cast<int>(call->seqused_k.shape[0]),
                             .total_q = static_cast<int>(call->q.shape[0]),
                             .q_heads = static_cast<int>(call->q.shape[1]),
                             .kv_heads = static_cast<int>(call->k.shape[1]),
                             .scale = call->softmax_scale,
                             .causal = call->causal != 0};
  const mine::simt::LaunchResult launched = mine::attend(args, call->stream);
  return launched.ok() ? ATTNFUZZ_OK : attnfuzz_because(reason, ATTNFUZZ_FAILED, launched.error.c_str());
}

constexpr AttnfuzzSubject kSubject{.abi_major = ATTNFUZZ_ABI_MAJOR,
                                   .abi_minor = ATTNFUZZ_ABI_MINOR,
                                   .name = "mine",
                                   .device = ATTNFUZZ_SUBJECT_DEVICE,
                                   .contract = kContract,
                                   .run = run};

}  // namespace

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) { return index == 0 ? &kSubject : nullptr; }
