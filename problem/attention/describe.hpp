// Cases and mismatches in words.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "problem/case.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz {

/// One line, such as "1 request, q_len 1, kv_len 18, 1 head of 64, bf16, causal, window 16".
std::string describe(const Call& call);

/// Such as "row 0, head 0, column 1: got 0, exact 0.0588 +/- 0.0007".
std::string describe(const Mismatch& mismatch, const Call& call, bool unwritten);

/// Such as "98% of the output of request 2 could not be judged", followed by the reason.
std::string describe(const UnjudgedRequest& unjudged, const Call& call);

/// Such as "1 request" or "1,024 cases".
std::string counted(std::int64_t count, std::string_view noun);
std::string with_commas(std::int64_t number);

}  // namespace attnfuzz
