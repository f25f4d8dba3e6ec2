#pragma once

#include <string>

#include "problem/attention/call.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz {

/// One line, such as "1 request, q_len 1, kv_len 18, 1 head of 64, bf16, causal, window 16".
std::string describe(const Call& call);

/// Names the request too, if the call has several.
std::string describe(const Mismatch& mismatch, const Call& call, bool unwritten);

/// Such as "98% of the output of request 2 could not be judged", followed by the reason.
std::string describe(const UnjudgedRequest& unjudged, const Call& call);

}  // namespace attnfuzz
