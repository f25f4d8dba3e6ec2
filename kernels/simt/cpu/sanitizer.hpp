// AddressSanitizer's hooks, declared weak so that they are null in a program without it. The back end itself
// is never instrumented, so one build of it serves both instrumented and plain kernels.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __sanitizer_start_switch_fiber(void** fake_stack,
                                                                              const void* bottom,
                                                                              std::size_t size);
[[gnu::weak, gnu::visibility("default")]] void __sanitizer_finish_switch_fiber(void* fake_stack,
                                                                               const void** old_bottom,
                                                                               std::size_t* old_size);
[[gnu::weak, gnu::visibility("default")]] void __asan_poison_memory_region(const volatile void* begin,
                                                                           std::size_t size);
[[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(const volatile void* begin,
                                                                             std::size_t size);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace attnfuzz::simt::cpu {

inline bool under_asan() { return __asan_poison_memory_region != nullptr; }

}  // namespace attnfuzz::simt::cpu
