// Says where a call of the delta rule is wrong. The call must have a wrong head.
#pragma once

#include "oracle/delta/causes/seen.hpp"
#include "problem/result/cause.hpp"

namespace attnfuzz::oracle::linear {

std::vector<std::string> where_wrong(const SeenCall& call);
/// Maps the output of the first wrong sequence, with a line for each head.
ErrorMap map_of(const SeenCall& call);

}  // namespace attnfuzz::oracle::linear
