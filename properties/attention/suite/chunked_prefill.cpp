#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/row_slices.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_chunked_prefill(Choices& choices, const Contract& contract, Size largest) {
  Case c{{draw_causal_call(choices, contract, largest)}};
  Call& whole = c.calls.front();
  if (!whole.requests.empty())
    whole.requests.front().q_len = std::min({whole.requests.front().kv_len, contract.max_q_len, 72});
  if (contract.restricts_lengths() || whole.append) conform(whole, causal_part(contract));
  const int rows = extents_of(whole).max_q_len;
  const int chunk = std::max(draw_length(choices, whole, std::max(rows - 1, 1)), (rows + 3) / 4);
  for (int begin = 0; begin < rows; begin += chunk)
    add_piece(c, contract, [&](const Request&) { return Rows{begin, begin + chunk}; });
  return c;
}

}  // namespace

extern const Property kChunkedPrefill{
    "chunked-prefill",  "a prefill in chunks equals one prefill", 1, {Feature::causal}, draw_chunked_prefill,
    allows_bottom_right};

}  // namespace attnfuzz::attention
