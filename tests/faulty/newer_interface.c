/* A subject from a later major version. Being C99, it also shows that the header is. */
#include <attnfuzz/subject.h>

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) {
  static const AttnfuzzSubject subject = {
      .abi_major = ATTNFUZZ_ABI_MAJOR + 1, .name = "newer", .device = ATTNFUZZ_CPU};
  return index == 0 ? &subject : NULL;
}
