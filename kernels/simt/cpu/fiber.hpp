#pragma once

#include <optional>

#include "guarded_memory.hpp"

namespace attnfuzz::simt::cpu {

class Fiber;

/// Saves the stack pointer in `*from`, and resumes the stack at `to`. A new stack's function receives `next`.
extern "C" [[gnu::visibility("hidden")]] void attnfuzz_simt_jump(Fiber* next, void** from, void* to);

/// A stack, and the point at which its execution was suspended.
class Fiber {
 public:
  /// Represents the calling thread's own stack.
  Fiber() = default;

  /// `body` starts at the first switch to this fiber, and must not return.
  Fiber(void (*body)(Fiber&), std::size_t number);

  /// Leaves this fiber, which must be the running one, and returns when another switches back to it.
  /// Make this a tail call: the processor mispredicts every return that follows a switch.
  void switch_to(Fiber& next) {
#ifdef __x86_64__
    if (!under_asan()) return attnfuzz_simt_jump(&next, &context_, next.context_);
#endif
    switch_with_boost(next);
  }

 private:
  void switch_with_boost(Fiber& next);
  void arrive_with_boost(void* previous_context);

  void* context_ = nullptr;
  Fiber* previous_ = nullptr;
  void (*body_)(Fiber&) = nullptr;
  std::optional<GuardedMemory> stack_;
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
  void* fake_stack_ = nullptr;
};

}  // namespace attnfuzz::simt::cpu
