#include <array>

#include "subjects/adapter.hpp"

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::subjects;
  constexpr std::array kSubjects{plain,   prefill,      decode,  decode_invariant, mixed,
                                 cascade, planner,      merge,   plain_backward,   backward,
                                 sparse,  block_sparse, kvcache, delta_recurrent,  delta_chunked};
  // On the CPU back end, `prefill` already runs the portable code, so only CUDA lists both.
  if (index == kSubjects.size() && prefill()->device == ATTNFUZZ_CUDA) return prefill_portable();
  return index < kSubjects.size() ? kSubjects[index]() : nullptr;
}
