// A search for the inputs on which a kernel's error comes closest to its bound.
#pragma once

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

/// Writes the call's outputs. False if it refuses the call.
using AnyKernel = std::function<bool(Call&)>;

/// Moves one element, row or column, or the whole tensor, or makes them all one number.
void move_part(Tensor& tensor, std::int64_t rows, int columns, Random& random);
/// Does that to one of the call's inputs, or moves one of its options.
void move_something(Call& call, Random& random);

/// Changes values and options at random, `moves` times, and keeps each change that does not lower the largest
/// error over bound in `output`. Returns that ratio, and leaves its inputs in the call. It stops above 1.
double climb(Call& call, const AnyKernel& kernel, Output output, int moves, Random& random);

/// Every number that is not zero, exactly.
std::string spelled_out(const Call& call);

}  // namespace attnfuzz::oracle::test
