#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <optional>

#include "guarded_memory.hpp"

namespace attnfuzz::simt::cpu {

/// A stack, and the place where it stopped. This uses Boost.Context's bare switch because its `fiber` class
/// tells AddressSanitizer of switches only in a special build, and unwinds a stack to destroy it.
class Fiber {
 public:
  /// Stands for the calling thread's own stack.
  Fiber() = default;

  /// `body` starts at the first switch to this fiber, and must not return.
  Fiber(void (*body)(Fiber&), std::size_t number)
      : body_(body), stack_(std::in_place, kStackBytes), bottom_(stack_->begin()), size_(stack_->size()) {
    // Stacks that all began at a page boundary would compete for the same few cache sets.
    const std::size_t offset = number * 17 % 256 * 64;
    context_ = boost::context::detail::make_fcontext(stack_->end() - offset, size_ - offset, start);
  }

  /// Leaves this fiber, which must be the running one, and returns when another switches back to it.
  /// Inlined, because the processor mispredicts every return that follows a switch.
  [[gnu::always_inline]] void switch_to(Fiber& next) {
    if (under_asan()) __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
    next.previous_ = this;
    arrive(boost::context::detail::jump_fcontext(next.context_, &next));
  }

 private:
  static constexpr std::size_t kStackBytes = std::size_t{256} * 1024;

  static void start(boost::context::detail::transfer_t transfer) {
    Fiber& self = *static_cast<Fiber*>(transfer.data);
    self.arrive(transfer);
    self.body_(self);
  }

  void arrive(boost::context::detail::transfer_t transfer) {
    previous_->context_ = transfer.fctx;
    if (under_asan()) __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
  }

  boost::context::detail::fcontext_t context_ = nullptr;
  Fiber* previous_ = nullptr;
  void (*body_)(Fiber&) = nullptr;
  std::optional<GuardedMemory> stack_;
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
  void* fake_stack_ = nullptr;
};

}  // namespace attnfuzz::simt::cpu
