#include <algorithm>

#include "problem/validate.hpp"
#include "properties/conform.hpp"
#include "properties/edits.hpp"
#include "properties/property.hpp"

namespace attnfuzz {
namespace {

/// Gives `call` one of the options of a fresh draw.
void change_one_option(Choices& choices, const Contract& contract, Call& call) {
  Call other = call;
  remove_feature(other, Feature::alibi);
  draw_options(choices, contract, other);
  const Options& from = other.options;
  Options& to = call.options;
  switch (choices.between(0, 6)) {
    case 0: to.causal = !to.causal; return;
    case 1: to.window_left = from.window_left; return;
    case 2: to.softcap = from.softcap; return;
    case 3: to.temperature_len = from.temperature_len; return;
    case 4: to.sinks = from.sinks; return;
    case 5:
      if (!call.has_request_slopes()) call.slopes = other.slopes;
      return;
    default: to.scale = to.scale.value_or(0.125F) * 3; return;
  }
}

void change_one_thing(Choices& choices, const Contract& contract, Size largest, Call& call) {
  switch (choices.between(0, 7)) {
    case 0: ++call.values.seed; return;
    case 1:
      call.dtype = choices.pick(contract.dtypes.members());
      draw_values(choices, call);
      return;
    case 2: return draw_layouts(choices, contract, call);
    case 3: draw_lengths(choices, contract, std::min(largest, Size::small), call); [[fallthrough]];
    case 4:
      if (call.placement.paging) draw_pages(choices, contract, call);
      return;
    default: return change_one_option(choices, contract, call);
  }
}

Case draw_call_after_call(Choices& choices, const Contract& contract, Size largest) {
  const Call first = draw_small_call(choices, contract, largest);
  for (int attempt = 0; attempt < 8; ++attempt) {
    Call second = first;
    change_one_thing(choices, contract, largest, second);
    conform(second, contract);
    if (Case c{{first, second}}; second != first && is_valid(c) && !breach(contract, c)) return c;
  }
  Call second = first;
  ++second.values.seed;
  return {{first, second}};
}

}  // namespace

extern const Property kCallAfterCall{
    "call-after-call",
    "right after a call that differs in one thing, which a stale cache is not",
    2,
    {},
    draw_call_after_call};

}  // namespace attnfuzz
