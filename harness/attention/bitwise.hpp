// Compares the outputs of calls bit for bit, where a contract claims that they are identical.
#pragma once

#include <optional>
#include <string>

#include "harness/attention/logical.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Returns the ways in which two calls differ, which always include `repeat`. Returns nothing if they do not
/// compute the same function of the same values.
std::optional<EnumSet<Variation>> variations_between(const Call& a, const Call& b);

struct BitComparison {
  bool any_rows = false;  ///< The calls have a request with rows in common.
  std::optional<std::string> difference;
};

BitComparison compare_bits(const Call& a, const LogicalOutputs& of_a, const Call& b,
                           const LogicalOutputs& of_b);

}  // namespace attnfuzz::attention
