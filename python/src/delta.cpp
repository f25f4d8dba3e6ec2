// Passes a call of the delta rule to Python, with the members of Delta.
#include <nanobind/stl/string_view.h>

#include "python/src/subject.hpp"

namespace attnfuzz::python {

void connect(delta::Operation /*operation*/, AttnfuzzSubject& subject) {
  subject.delta = [](const AttnfuzzDelta* call, AttnfuzzReason* reason) {
    return run_step("run", reason, [&](nb::dict& fields) {
      for (const auto& [name, tensor] : {std::pair{"q", &call->q},
                                         {"k", &call->k},
                                         {"v", &call->v},
                                         {"g", &call->g},
                                         {"beta", &call->beta},
                                         {"out", &call->out},
                                         {"cu_seqlens", &call->cu_seqlens},
                                         {"initial_state", &call->initial_state},
                                         {"final_state", &call->final_state},
                                         {"state_indices", &call->state_indices},
                                         {"num_accepted", &call->num_accepted},
                                         {"has_initial_state", &call->has_initial_state},
                                         {"a_log", &call->a_log},
                                         {"dt_bias", &call->dt_bias}})
        fields[name] = subject_tensor(*tensor);
      fields["gate"] = name_of(static_cast<delta::Gate>(call->gate));
      fields["lower_bound"] = call->gate == ATTNFUZZ_GATE_BOUNDED ? nb::cast(call->lower_bound) : nb::none();
      fields["scale"] = call->scale;
      fields["l2norm"] = call->l2norm != 0;
      fields["beta_sigmoid"] = call->beta_sigmoid != 0;
      fields["negative_eigenvalues"] = call->negative_eigenvalues != 0;
      fields["v_first"] = call->v_first != 0;
      fields["stream"] = reinterpret_cast<std::uintptr_t>(call->stream);
    });
  };
}

}  // namespace attnfuzz::python
