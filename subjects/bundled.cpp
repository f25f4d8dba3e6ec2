#include <array>

#include "subjects/adapter.hpp"

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::subjects;
  constexpr std::array kSubjects{plain,        prefill, decode,          decode_invariant, mixed,  cascade,
                                 planner,      merge,   plain_backward,  backward,         sparse, sparse_mla,
                                 block_sparse, kvcache, delta_recurrent, delta_chunked};
  if (index < kSubjects.size()) return kSubjects[index]();
  // On the CPU back end, `prefill` and `decode` already run the portable code, so only CUDA lists these.
  constexpr std::array kPortable{prefill_portable, decode_portable};
  const std::size_t further = index - kSubjects.size();
  return further < kPortable.size() && prefill()->device == ATTNFUZZ_CUDA ? kPortable[further]() : nullptr;
}
