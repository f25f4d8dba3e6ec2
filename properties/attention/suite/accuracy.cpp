#include <algorithm>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_accuracy(Choices& choices, const Contract& contract, Size /*largest*/) {
  Call call = plain_call(contract);
  call.dtype = choices.pick((contract.dtypes - EnumSet<Dtype>{Dtype::fp32}).members());
  if ((contract.arithmetic.steps & kFp8Steps).empty()) draw_fp8(choices, contract, call);
  call.heads.qk_size = call.heads.v_size = contract.head_dims.nearest(choices.pick({64, 64, 128}));
  call.options.causal = contract.has(Feature::causal) && choices.one_in(2);
  Request& request = call.requests.front();
  request.kv_len = std::min(choices.between(kFewestAccuracyKeys, choices.one_in(8) ? kAccuracyKeys : 128),
                            contract.max_kv_len);
  request.q_len = std::min(choices.pick({4, 8, 1}), contract.max_q_len);
  conform_lengths(call, contract);
  draw_paging(choices, contract, call);
  if (call.placement.paging) draw_pages(choices, contract, call);
  if (contract.has(Feature::splits) && choices.one_in(2))
    call.placement.splits = draw_splits(choices, contract, call);
  conform(call, contract);

  Case c{.calls = std::vector(kAccuracyCalls, call), .accuracy = true};
  auto seed = static_cast<std::uint32_t>(choices.below(1U << 24U));
  for (Call& each : c.calls) each.values.seed = seed++;
  return c;
}

}  // namespace

extern const Property kAccuracy{"accuracy",
                                "error and bias are near an ideal kernel's (this catches a truncated output)",
                                1,
                                {},
                                draw_accuracy,
                                accuracy_applies,
                                /*fuzzed=*/false};

}  // namespace attnfuzz::attention
