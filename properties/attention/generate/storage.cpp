// Draws FP8, MLA shapes and named cache layouts. None consumes a choice unless the contract has its feature.
#include <algorithm>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::attention {
namespace {

bool uses(Choices& choices, const Contract& contract, Feature feature, int one_in) {
  return contract.always.has(feature) || (contract.has(feature) && choices.uses(feature, one_in));
}

/// Descales are seldom powers of two, which would hide a rounding, and seldom equal, which would hide a swap.
std::vector<float> draw_descale(Choices& choices, int count) {
  const float unit = choices.pick({0x1p-6F, 0x1p-6F, 0x1p-5F, 0x1p-12F});
  DerivedChoices each(choices);
  std::vector<float> descales(count);
  for (float& descale : descales) descale = unit * (static_cast<float>(each.between(160, 1100)) * 0.1F);
  return descales;
}

}  // namespace

void draw_fp8(Choices& choices, const Contract& contract, Call& call) {
  call.fp8.reset();
  if (!uses(choices, contract, Feature::fp8_kv, 4)) return;
  Fp8& fp8 = call.fp8.emplace();
  fp8.dtype = choices.pick(contract.fp8_dtypes.members());
  fp8.with_q = needs_fp8_q(contract) || uses(choices, contract, Feature::fp8_qkv, 3);
}

void draw_mla(Choices& choices, const Contract& contract, Call& call) {
  if (!contract.always.has(Feature::mla) && uses(choices, contract, Feature::mla_absorbed, 14)) {
    make_absorbed(contract, call);
  } else if (uses(choices, contract, Feature::mla, 14)) {
    make_mla(call);
  }
}

void draw_many_absorbed_heads(Choices& choices, const Contract& contract, Call& call) {
  if (!call.v_in_k || !contract.has(Feature::gqa) || contract.restricts_lengths() || !choices.one_in(3))
    return;
  call.heads.q = std::min(choices.pick({16, 16, 17, 32, 64, 128}), contract.max_heads);
  call.requests.resize(std::min<std::size_t>(call.requests.size(), call.heads.q > 32 ? 1 : 2));
  for (Request& request : call.requests) {
    request.q_len = std::min(request.q_len, 2);
    const int keys = draw_length(choices, call, call.heads.q > 32 ? 70 : 140);
    request.kv_len = std::min(keys, contract.max_kv_len);
  }
}

void draw_descales(Choices& choices, const Contract& contract, Call& call) {
  if (!call.fp8 || !contract.has(Feature::descale)) return;
  Fp8& fp8 = *call.fp8;
  for (const auto descale : kDescales) (fp8.*descale).clear();
  if (!choices.mostly_uses(Feature::descale, 5)) return;
  const int count = uses(choices, contract, Feature::descale_per_head, 2) ? call.heads.kv : 1;
  if (fp8.with_q) fp8.q_descale = draw_descale(choices, count);
  fp8.k_descale = draw_descale(choices, count);
  fp8.v_descale = call.v_in_k ? fp8.k_descale : draw_descale(choices, count);
  fp8.per_request = uses(choices, contract, Feature::descale_per_request, 2);
}

void draw_cache_layout(Choices& choices, const Contract& contract, Call& call) {
  call.placement.cache.reset();
  const std::vector<CacheLayout> layouts = cache_layouts_for(contract, call);
  if (call.placement.paging && !layouts.empty() && uses(choices, contract, Feature::cache_layout, 4))
    call.placement.cache = choices.pick(layouts);
}

}  // namespace attnfuzz::attention
