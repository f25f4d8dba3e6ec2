// What the adapters of all bundled kernels share.
#pragma once

#include <attnfuzz/subject.h>

#include <attnfuzz/kernels/attention.hpp>
#include <string>

namespace attnfuzz::subjects {

kernels::Arguments arguments_of(const AttnfuzzCall& call);
AttnfuzzStatus status_of(const kernels::Status& status, AttnfuzzReason* reason);

template <kernels::Status (*kKernel)(const kernels::Arguments&)>
AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  return status_of(kKernel(arguments_of(*call)), reason);
}

/// Serves calls that force up to the most splits, and calls that let the kernel choose.
std::size_t workspace_for(const AttnfuzzCapacities& most, std::size_t (*size_of)(const kernels::Arguments&));

/// What every bundled subject promises of pages and memory, with these `features` and other `fields`.
std::string paged_contract(const std::string& features, const std::string& fields);

/// The same, with all that the kernels compute besides `more_features`.
std::string contract(const std::string& more_features, const std::string& fields);

inline constexpr const char* kTensorCoreFields =
    R"("dtypes": ["fp16", "bf16"], "head_dims": {"multiple_of": 8, "max": 128}, )";

/// The same for `prefill`, `decode` and what is made of them.
std::string tensor_core_contract(const std::string& more_features, const std::string& fields);

/// A subject on this build's device. The strings must outlive it.
AttnfuzzSubject subject(const char* name, const char* summary, const std::string& contract,
                        decltype(AttnfuzzSubject::run) run);

// One for each kernel, in the file of its name.
const AttnfuzzSubject* plain();
const AttnfuzzSubject* prefill();
const AttnfuzzSubject* prefill_portable();
const AttnfuzzSubject* decode();
const AttnfuzzSubject* decode_invariant();
const AttnfuzzSubject* mixed();
const AttnfuzzSubject* cascade();
const AttnfuzzSubject* planner();
const AttnfuzzSubject* merge();

}  // namespace attnfuzz::subjects
