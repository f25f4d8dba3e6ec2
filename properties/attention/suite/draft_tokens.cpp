#include <algorithm>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/row_slices.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_draft_tokens(Choices& choices, const Contract& contract, Size largest) {
  Case c{{draw_causal_call(choices, contract, largest)}};
  const int tokens = std::min(choices.between(2, 5), contract.max_q_len);
  for (Request& request : c.calls.front().requests) request.q_len = std::min(tokens, request.kv_len);
  if (contract.restricts_lengths() || c.calls.front().append) conform(c.calls.front(), causal_part(contract));
  for (int row = 0; row < tokens; ++row)
    add_piece(c, contract, [&](const Request&) { return Rows{row, row + 1}; });
  return c;
}

}  // namespace

extern const Property kDraftTokens{"draft-tokens",
                                   "verifying k draft tokens at once equals k single decodes",
                                   1,
                                   {Feature::causal},
                                   draw_draft_tokens,
                                   allows_bottom_right};

}  // namespace attnfuzz::attention
