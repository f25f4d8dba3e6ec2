#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

AttnfuzzStatus setup(const AttnfuzzCapacities* most, void** /*state*/, std::size_t* workspace_bytes,
                     AttnfuzzReason* /*reason*/) {
  *workspace_bytes = workspace_for(*most, kernels::workspace_size);
  return ATTNFUZZ_OK;
}

}  // namespace

const AttnfuzzSubject* decode() {
  static const std::string text =
      contract(R"("splits")", kTensorCoreFields + std::string(R"("bitwise": ["page_order", "layout"])"));
  static const AttnfuzzSubject entry = [] {
    AttnfuzzSubject made = subject("decode", "the split-KV kernel for few rows per request, with its merge",
                                   text, run<kernels::decode>);
    made.setup = setup;
    return made;
  }();
  return &entry;
}

}  // namespace attnfuzz::subjects
