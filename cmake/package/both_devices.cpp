// The entry point of a library that holds two builds of the same subjects. attnfuzz_add_subject() gives each
// build's attnfuzz_subject() one of the names below.
#include <attnfuzz/subject.h>

extern "C" const AttnfuzzSubject* subjects_on_cpu(uint32_t index);
extern "C" const AttnfuzzSubject* subjects_on_cuda(uint32_t index);

namespace {

struct Build {
  decltype(&attnfuzz_subject) subjects;
  AttnfuzzDevice device;
};

constexpr Build kBuilds[] = {{subjects_on_cpu, ATTNFUZZ_CPU}, {subjects_on_cuda, ATTNFUZZ_CUDA}};

/// More than attnfuzz loads, so that it is the one to complain of a list without an end.
constexpr uint32_t kMostSubjects = 1U << 16U;

}  // namespace

// An adapter that names one device outright gets only that build, so that no code runs under the other's
// name.
const AttnfuzzSubject* attnfuzz_subject(uint32_t index) {
  for (const Build& build : kBuilds) {
    for (uint32_t i = 0; i < kMostSubjects; ++i) {
      const AttnfuzzSubject* subject = build.subjects(i);
      if (subject == nullptr) break;
      if (subject->device == build.device && index-- == 0) return subject;
    }
  }
  return nullptr;
}
