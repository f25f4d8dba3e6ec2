#include <algorithm>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"

namespace attnfuzz::attention {
namespace {

/// Changes one option of `call`, mostly to a freshly drawn value.
void change_one_option(Choices& choices, const Contract& contract, Call& call) {
  Call other = call;
  remove_feature(other, Feature::alibi);
  draw_options(choices, contract, other);
  const Options& from = other.options;
  Options& to = call.options;
  if (call.fp8 && contract.has(Feature::descale) && choices.one_in(3))
    return draw_descales(choices, contract, call);
  // Few contracts claim an opt-in option, so each has a draw of its own, which other contracts do not make.
  bool changed = false;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if (changed || !option.is_opt_in || !contract.has(feature_of(option)) || !choices.one_in(9)) return;
    changed = true;
    if (option.is_on(to)) {
      to.*option.member = from.*option.member;
    } else {
      add_feature(contract, feature_of(option), call);
    }
  });
  if (changed) return;
  switch (choices.between(0, 8)) {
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
  switch (choices.between(0, 9)) {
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

/// A subject's cache key can omit many things. So each case changes several, unless the subject compiles.
Case draw_call_after_call(Choices& choices, const Contract& contract, Size largest) {
  Case c{{draw_call(choices, contract, std::min(largest, Size::small))}};
  for (int changes = contract.compiles() ? 1 : choices.between(1, 5); changes > 0; --changes)
    c.calls.push_back(next_call(choices, contract, largest, c.calls.back()));
  return c;
}

}  // namespace

Call next_call(Choices& choices, const Contract& contract, Size largest, const Call& last) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    Call next = last;
    change_one_thing(choices, contract, largest, next);
    conform(next, contract);
    if (const Case c{{last, next}}; next != last && is_valid(c) && !violation(contract, c)) return next;
  }
  Call next = last;
  ++next.values.seed;
  return next;
}

extern const Property kCallAfterCall{
    "call-after-call",
    "a call is right after one that differs in one setting (this catches stale caches)",
    2,
    {},
    draw_call_after_call};

}  // namespace attnfuzz::attention
