// Finds correct values that were written to the wrong place.
#pragma once

#include <string>

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Says whose exact values the call's first wrong row holds: other columns', or another row's. It may be
/// empty.
std::string displacement_in(const JudgedCall& call);

}  // namespace attnfuzz::oracle
