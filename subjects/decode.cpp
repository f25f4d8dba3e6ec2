#include <algorithm>

#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

AttnfuzzStatus setup(const AttnfuzzCapacities* most, void** /*state*/, std::size_t* workspace_bytes,
                     AttnfuzzReason* /*reason*/) {
  kernels::Arguments sizes;
  sizes.total_q = most->total_q;
  sizes.q_heads = most->q_heads;
  sizes.v_size = most->v_size;
  sizes.max_seqlen_k = most->max_seqlen_k;
  const std::size_t when_it_chooses = kernels::workspace_size(sizes);
  sizes.num_splits = most->num_splits;
  *workspace_bytes = std::max(when_it_chooses, kernels::workspace_size(sizes));
  return ATTNFUZZ_OK;
}

}  // namespace

const AttnfuzzSubject* decode() {
  static const std::string text = contract(R"("splits")", R"(
      "dtypes": ["fp16", "bf16"], "head_dims": {"multiple_of": 8, "max": 128}, "bitwise": ["page_order", "layout"])");
  static const AttnfuzzSubject entry = [] {
    AttnfuzzSubject made = subject("decode", "the split-KV kernel for few rows per request, with its merge",
                                   text, run<kernels::decode>);
    made.setup = setup;
    return made;
  }();
  return &entry;
}

}  // namespace attnfuzz::subjects
