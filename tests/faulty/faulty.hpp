// Subjects that wrap the plain kernel and misbehave around it, one for each thing that the harness must
// notice.
#pragma once

#include <string>
#include <vector>

#include "subjects/adapter.hpp"

namespace attnfuzz::faulty {

using Run = decltype(AttnfuzzSubject::run);

inline AttnfuzzStatus right(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  return subjects::run<kernels::plain>(state, call, reason);
}

/// Most faults wait for this, so that shrinking has something to find: a soft cap, and more than 20 keys.
inline bool triggered(const AttnfuzzCall* call) {
  return call->softcap > 0 && call->max_seqlen_k > 20 && call->max_seqlen_q > 0;
}

inline AttnfuzzSubject named(const char* name, Run run) {
  static const std::string contract = R"({
      "dtypes": ["bf16"], "head_dims": [32], "page_sizes": [4, 16], "max_work": 20000000, "bitwise": ["page_order"],
      "features": ["causal", "scale", "softcap", "sinks", "lse", "packed", "paged", "graph"]})";
  return subjects::subject(name, nullptr, contract, run);
}

inline AttnfuzzSubject with_contract(const char* contract, AttnfuzzSubject subject) {
  subject.contract = contract;
  return subject;
}

}  // namespace attnfuzz::faulty
