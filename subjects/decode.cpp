#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

kernels::Arguments invariantly(kernels::Arguments arguments) {
  arguments.batch_invariant = true;
  return arguments;
}

kernels::Status invariant_decode(const kernels::Arguments& arguments) {
  return kernels::decode(invariantly(arguments));
}
std::size_t invariant_workspace(const kernels::Arguments& arguments) {
  return kernels::workspace_size(invariantly(arguments));
}

template <std::size_t (*kSizeOf)(const kernels::Arguments&)>
AttnfuzzSubject with_workspace(AttnfuzzSubject subject) {
  subject.setup = [](const AttnfuzzCapacities* most, void**, std::size_t* workspace_bytes, AttnfuzzReason*) {
    *workspace_bytes = workspace_for(*most, kSizeOf);
    return ATTNFUZZ_OK;
  };
  return subject;
}

}  // namespace

const AttnfuzzSubject* decode() {
  static const std::string text =
      tensor_core_contract(R"("splits", "mla_absorbed")", R"("bitwise": ["page_order", "layout"])");
  static const AttnfuzzSubject entry = with_workspace<kernels::workspace_size>(subject(
      "decode", "the split-KV kernel for few rows per request, with its merge", text, run<kernels::decode>));
  return &entry;
}

const AttnfuzzSubject* decode_portable() {
  static const std::string text = decode()->contract;
  static const AttnfuzzSubject entry = with_workspace<kernels::workspace_size>(subject(
      "decode-portable", "decode's code for sm_80, also on Hopper", text, run<portably<kernels::decode>>));
  return &entry;
}

const AttnfuzzSubject* decode_invariant() {
  static const std::string text =
      tensor_core_contract(R"("mla_absorbed")", R"("bitwise": ["page_order", "layout", "batch"])");
  static const AttnfuzzSubject entry = with_workspace<invariant_workspace>(
      subject("decode-invariant", "decode, with the same bits for a request in any batch", text,
              run<invariant_decode>));
  return &entry;
}

}  // namespace attnfuzz::subjects
