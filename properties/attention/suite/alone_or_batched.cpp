#include <algorithm>
#include <utility>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

/// A kernel's tiles and splits can depend on the whole batch. So this runs a serving engine's mixed batch,
/// and then its first requests one by one.
Case draw_each_alone(Choices& choices, const Contract& contract) {
  constexpr std::size_t kMostAlone = 3;
  Case c{{draw_mixed_serving_call(choices, contract, {1 << 27, 1 << 22})}};
  for (std::size_t n = 0; n < std::min(c.calls.front().requests.size(), kMostAlone); ++n) {
    Call alone = c.calls.front();
    alone.requests = {c.calls.front().requests[n]};
    conform(alone, contract);
    c.calls.push_back(std::move(alone));
  }
  return c;
}

Case draw_alone_or_batched(Choices& choices, const Contract& contract, Size largest) {
  if (contract.bitwise.has(Variation::batch) && largest > Size::small && choices.one_in(2))
    return draw_each_alone(choices, contract);
  const Call batch = draw_small_call(choices, contract, largest);
  Call other = batch;
  choices.shuffle(other.requests);
  if (other.requests.size() > 1 && !choices.one_in(4)) other.requests.resize(1);
  conform(other, contract);
  return Case{{batch, other}};
}

}  // namespace

extern const Property kAloneOrBatched{"alone-or-batched",
                                      "a request is right by itself and among others, in any order",
                                      2,
                                      {Feature::several_requests},
                                      draw_alone_or_batched};

}  // namespace attnfuzz::attention
