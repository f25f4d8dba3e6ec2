/* A subject that was built for interface 1.0. */
#include <attnfuzz/subject.h>

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) {
  static const AttnfuzzSubject subject = {
      .abi_major = 1, .abi_minor = 0, .name = "older", .device = ATTNFUZZ_CPU};
  return index == 0 ? &subject : NULL;
}
