#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {

const AttnfuzzSubject* plain() {
  static const std::string text =
      contract(R"("v_head_size", "chunk", "tree", "fp8_qkv", "descale_per_head", "mla", "mla_absorbed")", R"(
      "cache_layouts": ["PSHD", "PHSD", "2PSHD", "P2SHD", "P2HSD", "PSH2D", "PHS2D", "vllm_v0"],
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "alignment": 1, "strided_columns": true,
      "bitwise": ["page_order", "layout", "batch"])");
  static const AttnfuzzSubject entry =
      subject("plain", "the readable kernel: any type, head size and strides", text, run<kernels::plain>);
  return &entry;
}

}  // namespace attnfuzz::subjects
