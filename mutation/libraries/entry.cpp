// A library with only the bundled subject that ATTNFUZZ_ONLY_SUBJECT names.
#include "subjects/adapter.hpp"

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  return index == 0 ? attnfuzz::subjects::ATTNFUZZ_ONLY_SUBJECT() : nullptr;
}
