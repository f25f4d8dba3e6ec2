#include "subjects/adapter.hpp"

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  return index == 0 ? attnfuzz::subjects::plain() : nullptr;
}
