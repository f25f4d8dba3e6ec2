#include "properties/attention/generate/row_slices.hpp"

#include <algorithm>

#include "properties/attention/generate/conform.hpp"

namespace attnfuzz::attention {

Contract causal_part(const Contract& contract) {
  Contract causal = contract;
  causal.always.set(Feature::causal);
  // far_offsets goes too, because a stride that reaches 2^31 over all rows would not over a few.
  causal.features = causal.features - Features{Feature::top_left, Feature::rows_without_keys,
                                               Feature::far_offsets, Feature::tree};
  return causal;
}

Call draw_causal_call(Choices& choices, const Contract& contract, Size largest) {
  return draw_small_call(choices, causal_part(contract), std::min(largest, Size::small));
}

void add_piece(Case& c, const Contract& contract, const std::function<Rows(const Request&)>& rows_of) {
  Call piece = c.calls.front();
  for (Request& request : piece.requests) {
    const Rows rows = rows_of(request);
    const int end = std::clamp(rows.end, 0, request.q_len);
    request.kv_len -= request.q_len - end;
    request.q_len = end - std::clamp(rows.begin, 0, end);
  }
  std::erase_if(piece.requests, [](const Request& request) { return request.q_len == 0; });
  if (piece.requests.empty()) return;
  conform(piece, contract);
  // The contract's rules for lengths may forbid the piece.
  if (!violation(contract, {{piece}})) c.calls.push_back(std::move(piece));
}

}  // namespace attnfuzz::attention
