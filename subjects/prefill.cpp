#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {

const AttnfuzzSubject* prefill() {
  static const std::string text = contract("", R"(
      "dtypes": ["fp16", "bf16"], "head_dims": {"multiple_of": 8, "max": 128},
      "bitwise": ["page_order", "layout", "batch"])");
  static const AttnfuzzSubject entry =
      subject("prefill", "the tensor-core kernel for many rows per request", text, run<kernels::prefill>);
  return &entry;
}

}  // namespace attnfuzz::subjects
