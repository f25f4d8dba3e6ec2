// A search for the inputs on which a kernel's error comes closest to its bound.
#pragma once

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

/// Writes the call's outputs. False if it refuses the call.
using AnyKernel = std::function<bool(Call&)>;

/// Changes values and options at random, `moves` times, and keeps each change that does not lower the largest
/// error over bound in `output`. Returns that ratio, and leaves its inputs in the call. It stops above 1.
double climb(Call& call, const AnyKernel& kernel, Output output, int moves, Random& random);

/// Every number that is not zero, exactly.
std::string spelled_out(const Call& call);

}  // namespace attnfuzz::oracle::test
