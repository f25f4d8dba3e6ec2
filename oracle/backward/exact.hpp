// The gradients in multiprecision, directly from their definition.
#pragma once

#include "oracle/backward/gradients.hpp"

namespace attnfuzz::oracle::backward {

/// One request's KV head. `first_row` and `first_key` count the tokens of the earlier requests.
struct HeadPlace {
  std::int64_t request = 0;
  int kv_head = 0;
  std::int64_t first_row = 0;
  std::int64_t first_key = 0;
};

void for_each_head(const Problem& problem, const auto& visit) {
  HeadPlace place;
  for (const RequestInputs& request : problem.requests) {
    for (place.kv_head = 0; place.kv_head < problem.semantics.heads.kv; ++place.kv_head) visit(place);
    place = {place.request + 1, 0, place.first_row + request.q_len, place.first_key + request.kv_len};
  }
}

/// Multiprecision takes a few seconds for this many multiply-adds of the forward pass.
inline constexpr std::int64_t kExactBudget = std::int64_t{1} << 23;

/// Replaces the values of dQ, dK and dV in one head, unless that takes more than `budget` multiply-adds.
void make_exact(const Problem& problem, const HeadPlace& place, Gradients& gradients, std::int64_t budget);
/// Does so for the heads that together fit the budget. If all fit, it replaces dsinks and dmask too.
void make_exact(const Problem& problem, Gradients& gradients, std::int64_t budget);

}  // namespace attnfuzz::oracle::backward
