// The entry point of a library that holds two builds of the same subjects. attnfuzz_add_subject() gives each
// build's attnfuzz_subject() one of the names below.
#include <attnfuzz/subject.h>

extern "C" const AttnfuzzSubject* subjects_on_cpu(uint32_t index);
extern "C" const AttnfuzzSubject* subjects_on_cuda(uint32_t index);

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) {
  for (uint32_t i = 0; i <= index; ++i) {
    if (subjects_on_cpu(i) == nullptr) return subjects_on_cuda(index - i);
  }
  return subjects_on_cpu(index);
}
