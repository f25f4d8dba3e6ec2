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

/// The contract of a bundled kernel: what they all promise, with its own `features` and other `fields`.
std::string contract(const std::string& features, const std::string& fields);

/// A subject on this build's device. The strings must outlive it.
AttnfuzzSubject subject(const char* name, const char* summary, const std::string& contract,
                        decltype(AttnfuzzSubject::run) run);

// One for each kernel, in the file of its name.
const AttnfuzzSubject* plain();
const AttnfuzzSubject* prefill();
const AttnfuzzSubject* decode();

}  // namespace attnfuzz::subjects
