// The errors that a correct kernel can have in one head. docs/internals/delta-bound.md derives them.
#pragma once

#include "oracle/delta/head.hpp"

namespace attnfuzz::oracle::linear {

/// Neither member includes the last rounding, to the type in which a result is stored.
struct Allowance {
  Results bound;  ///< The largest error of each element.
  /// For each row, the sum of its elements' variances if every rounding were independent and as large as it
  /// can be. Only a chunked kernel has these.
  std::optional<Results> variance;
};

Allowance recurrent_allowance(const Head& head);
Allowance chunked_allowance(const Head& head, int chunk_size);

/// How much one token can lengthen a column of the state, apart from its decay.
double stretch_of(const Head& head, int token);

/// This covers the numbers that a kernel flushes to zero in fp32 or bf16, for inputs of a moderate size.
inline constexpr double kFlushed = 0x1p-90;

}  // namespace attnfuzz::oracle::linear
