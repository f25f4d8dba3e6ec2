// There are two ways to switch stacks. The x86-64 assembly is faster, since it does not save the
// floating-point modes and can be a tail call. Other processors and AddressSanitizer use Boost.Context's
// low-level switch. Boost's `fiber` class would notify the sanitizer only in a special build, and unwinds a
// stack to destroy it.
#include "fiber.hpp"

#include <boost/context/detail/fcontext.hpp>

#ifdef __x86_64__
// This ends in an indirect jump instead of `ret`. The processor would predict `ret` to return to the call
// site of the lane that is leaving, which is one operation ahead of the lane that resumes.
asm(R"(
  .pushsection .text
  .globl attnfuzz_simt_jump
  .hidden attnfuzz_simt_jump
  .type attnfuzz_simt_jump, @function
  .p2align 6
attnfuzz_simt_jump:
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rsi)
  mov %rdx, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  pop %rcx
  jmp *%rcx
  .size attnfuzz_simt_jump, . - attnfuzz_simt_jump
  .popsection
)");
#endif

namespace attnfuzz::simt::cpu {
namespace {

namespace context = boost::context::detail;

/// This is an odd number of pages. Stacks are mapped next to each other, and at a power-of-two distance their
/// tops would all compete for one set of the processor's TLB.
constexpr std::size_t kStackBytes = std::size_t{260} * 1024;

}  // namespace

Fiber::Fiber(void (*body)(Fiber&), std::size_t number)
    : body_(body), stack_(std::in_place, kStackBytes), bottom_(stack_->begin()), size_(stack_->size()) {
  // Stacks that all began at a page boundary would compete for the same few cache sets.
  const std::size_t offset = number * 17 % 64 * 64;
  std::byte* top = stack_->end() - offset;
#ifdef __x86_64__
  if (!under_asan()) {
    struct FirstFrame {
      void* registers[6];
      void (*resume)(Fiber&);
      void* caller;  ///< Null, which ends a backtrace.
    };
    context_ = new (top - sizeof(FirstFrame)) FirstFrame{{}, body, nullptr};
    return;
  }
#endif
  context_ = context::make_fcontext(top, size_ - offset, [](context::transfer_t transfer) {
    Fiber& self = *static_cast<Fiber*>(transfer.data);
    self.arrive_with_boost(transfer.fctx);
    self.body_(self);
  });
}

void Fiber::switch_with_boost(Fiber& next) {
  if (under_asan()) __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
  next.previous_ = this;
  arrive_with_boost(context::jump_fcontext(next.context_, &next).fctx);
}

void Fiber::arrive_with_boost(void* previous_context) {
  previous_->context_ = previous_context;
  if (under_asan()) __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
}

}  // namespace attnfuzz::simt::cpu
