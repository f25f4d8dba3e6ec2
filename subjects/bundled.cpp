// The list of bundled subjects.
#include <array>

#include "subjects/adapter.hpp"

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::subjects;
  constexpr std::array kSubjects{plain, prefill, decode, decode_invariant, mixed, cascade, planner};
  return index < kSubjects.size() ? kSubjects[index]() : nullptr;
}
