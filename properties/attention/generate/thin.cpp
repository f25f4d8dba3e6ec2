#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// Lengths are limited because an interpreter's time grows with the number of tiles, however narrow.
constexpr int kLongestThinCall = 4200;

/// `rows` is 0 for as many queries as keys.
void set_thin_lengths(const Contract& contract, int rows, int keys, Call& call) {
  keys = std::min(keys, contract.max_kv_len);
  call.requests = {{.q_len = std::min({rows > 0 ? rows : keys, keys, contract.max_q_len}), .kv_len = keys}};
  conform_lengths(call, contract);
}

int most_keys_within(std::int64_t budget, const Contract& contract, int rows, Call call) {
  int keys = kLongestThinCall;
  for (; keys > 1; keys -= 1 + keys / 32) {
    set_thin_lengths(contract, rows, keys, call);
    if (work_of(call) <= budget) break;
  }
  return std::max(keys, 1);
}

}  // namespace

Call draw_thin_call(Choices& choices, const Contract& contract) {
  Call call;
  draw_shape(choices, contract, Size::tiny, call);
  call.heads.q = call.heads.group() > 1 && choices.one_in(2) ? 2 : 1;
  call.heads.kv = 1;
  call.broadcast_kv = false;
  const int rows = choices.pick({1, 0, 0, 2, 5, 19});
  // The longest calls cost the most, so most lengths are halved a few times.
  const bool stretched = choices.one_in(8);
  const int halvings = stretched ? 0 : choices.between(0, 3);
  const std::int64_t budget = saturating_product({contract.max_work, stretched ? kThinAllowance : 1});
  const int most = std::max(most_keys_within(budget, contract, rows, call) >> halvings, 1);
  set_thin_lengths(contract, rows, most / 2 + draw_length(choices, call, most - most / 2), call);
  draw_all_but_shape(choices, contract, call);
  conform_pairs(call, contract);
  return call;
}

}  // namespace attnfuzz::attention
