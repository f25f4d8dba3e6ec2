#include <utility>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/row_slices.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_micro_batches(Choices& choices, const Contract& contract, Size largest) {
  Case c{{draw_causal_call(choices, contract, largest)}};
  const auto tokens = static_cast<int>(extents_of(c.calls.front()).q_rows);
  for (int begin = 0, cuts = choices.between(1, 2); begin < tokens; --cuts) {
    const int end = cuts > 0 ? choices.between(begin + 1, tokens - 1) : tokens;
    int next_token = 0;
    add_piece(c, contract, [&](const Request& request) {
      const int first = std::exchange(next_token, next_token + request.q_len);
      return Rows{begin - first, end - first};
    });
    begin = end;
  }
  return c;
}

}  // namespace

extern const Property kMicroBatches{
    "micro-batches",
    "a batch that is cut anywhere, even inside a request, equals the whole batch",
    1,
    {Feature::causal},
    draw_micro_batches,
    allows_bottom_right};

}  // namespace attnfuzz::attention
