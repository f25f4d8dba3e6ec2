#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {

const AttnfuzzSubject* prefill() {
  static const std::string text =
      contract("", kTensorCoreFields + std::string(R"("bitwise": ["page_order", "layout", "batch"])"));
  static const AttnfuzzSubject entry =
      subject("prefill", "the tensor-core kernel for many rows per request", text, run<kernels::prefill>);
  return &entry;
}

}  // namespace attnfuzz::subjects
