// Passes a merge to Python, with the members of Merge.
#include "python/src/subject.hpp"

namespace attnfuzz::python {

void connect(merge::Operation /*operation*/, AttnfuzzSubject& subject) {
  subject.merge = [](const AttnfuzzMerge* call, AttnfuzzReason* reason) {
    return run_step("run", reason, [&](nb::dict& fields) {
      fields["a"] = subject_tensor(call->a);
      fields["a_lse"] = subject_tensor(call->a_lse);
      fields["b"] = subject_tensor(call->b);
      fields["b_lse"] = subject_tensor(call->b_lse);
      fields["out"] = subject_tensor(call->out);
      fields["lse"] = subject_tensor(call->lse);
      fields["stream"] = reinterpret_cast<std::uintptr_t>(call->stream);
    });
  };
}

}  // namespace attnfuzz::python
