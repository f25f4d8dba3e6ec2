#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {

namespace {

const std::string& prefill_contract() {
  static const std::string text = tensor_core_contract("", R"("bitwise": ["page_order", "layout", "batch"])");
  return text;
}

}  // namespace

const AttnfuzzSubject* prefill() {
  static const AttnfuzzSubject entry = subject("prefill", "the tensor-core kernel for many rows per request",
                                               prefill_contract(), run<kernels::prefill>);
  return &entry;
}

const AttnfuzzSubject* prefill_portable() {
  static const AttnfuzzSubject entry = subject("prefill-portable", "prefill's code for sm_80, also on Hopper",
                                               prefill_contract(), run<portably<kernels::prefill>>);
  return &entry;
}

}  // namespace attnfuzz::subjects
