// This is compiled once for each program, so that the program links only the code that its target runs.
#include "fuzz/target.hpp"

std::unique_ptr<attnfuzz::fuzz::Target> attnfuzz::fuzz::linked_target() { return ATTNFUZZ_FUZZ_TARGET; }

/// Leak detection is off, because the tests already check for leaks.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "malloc_context_size=8:detect_leaks=0:" ATTNFUZZ_QUARANTINE;
}
