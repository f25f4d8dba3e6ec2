// A kernel for scaled caches is usually a family of kernels. The format, the heads, the phase of serving and
// the order of the cache's axes choose among them, so these calls go through that whole product.
#include <algorithm>

#include "problem/attention/stages.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/attention/large/outline.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::attention {
namespace {

struct Variant {
  ScaledFormat format;
  Heads heads;
  bool is_absorbed;
};

/// Returns each head size of the real models once. Absorbed MLA has only one size, and its kernels instead
/// depend on the number of heads that tensor parallelism leaves.
std::vector<std::pair<Heads, bool>> swept_heads(const Contract& contract) {
  std::vector<std::pair<Heads, bool>> found;
  const auto add = [&](const Heads& heads, bool is_absorbed) {
    if (heads.q <= contract.max_heads && std::ranges::count(found, std::pair{heads, is_absorbed}) == 0)
      found.emplace_back(heads, is_absorbed);
  };
  const bool has_groups = contract.has(Feature::gqa);
  for (const Model& real : real_models()) {
    const Model model = adapted(contract, real);
    const auto [q, kv, qk_size, v_size] = model.heads;
    if (!model.is_absorbed) {
      add({has_groups ? 4 : 2, 2, qk_size, v_size}, false);
      continue;
    }
    for (const int heads : {8, 16, 32, 64, 128})
      add({has_groups ? contract.absorbed_heads.nearest(heads) : 1, 1, qk_size, v_size}, true);
  }
  return found;
}

std::vector<Variant> variants_of(const Contract& contract) {
  std::vector<Variant> variants;
  for (const auto& [heads, is_absorbed] : swept_heads(contract)) {
    Call call{.heads = heads, .v_in_k = is_absorbed};
    if (contract.has(Feature::paged)) call.placement.paging = Paging{.page_size = 16};
    for (const ScaledFormat& format : contract.scaled_formats) {
      if (misfit(call, format).empty()) variants.push_back({format, heads, is_absorbed});
    }
  }
  return variants;
}

/// A chunk is a few rows longer than a query tile of 64, 128 or 256 rows, if the budget allows.
Outline draw_outline(Choices& choices, const Contract& contract, const Variant& variant, bool is_decode) {
  using enum Feature;
  Outline outline{.features = with_required(contract, {scaled_kv}),
                  .dtype = choices.pick(contract.dtypes.members()),
                  .qk_size = variant.heads.qk_size,
                  .v_size = variant.heads.v_size,
                  .page_size = contract.page_sizes.nearest(choices.pick({16, 16, 64})),
                  .kv_heads = {variant.heads.kv, variant.heads.kv},
                  .group = {variant.heads.group(), variant.heads.group()}};
  if (variant.is_absorbed) outline.features.set(mla_absorbed);
  for (const Feature feature : {permuted_pages, causal, key_lists, append}) {
    if (!choices.one_in(3)) add_if_allowed(contract, {feature}, outline.features);
  }
  const int tile = is_decode ? 64 : choices.pick({64, 128, 256});
  const int keys = std::min(tile + choices.between(6, 76), contract.max_kv_len);
  const int batch = contract.has(several_requests) && is_decode ? std::min(3, contract.max_batch) : 1;
  outline.keys = {keys, std::min(keys, 20)};
  outline.rows = {is_decode ? 1 : std::min({tile + choices.between(0, 6), keys, contract.max_q_len})};
  outline.batch = {batch, std::min(batch, 2)};
  outline.is_prompt = contract.lengths.has(LengthRule::q_equals_kv);
  if (outline.is_prompt) outline.rows = outline.keys;
  return outline;
}

bool has_heads_outside_tokens(const Call& call) {
  const PerAxis strides = geometry_of(call, extents_of(call), Tensor::k).strides;
  return strides[Axis::head] > strides[Axis::token];
}

/// Which layouts give that order depends on the contract, so this draws until one does.
std::optional<Call> draw_in_order(Choices& choices, const Contract& contract, const Budget& budget,
                                  const Outline& plain, bool heads_outside) {
  // Few draws put the heads outside the tokens.
  constexpr int kAttempts = 128;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Outline outline = plain;
    if (attempt > 0)
      add_if_allowed(contract, {choices.pick({Feature::strides, Feature::cache_layout})}, outline.features);
    Call call =
        draw_from_outline(choices, choices, contract, budget, outline,
                          [&](const Contract& narrow, Call& drawn) { draw_options(choices, narrow, drawn); });
    const Case c{{call}};
    if (call.scaled && is_valid(c) && !violation(contract, c) &&
        (call.heads.kv == 1 || has_heads_outside_tokens(call) == heads_outside))
      return call;
  }
  return std::nullopt;
}

}  // namespace

std::int64_t sweep_length(const Contract& contract) {
  return contract.has(Feature::scaled_kv) ? std::ssize(variants_of(contract)) : 0;
}

std::optional<Case> draw_format_sweep(Choices& choices, const Contract& contract, const Budget& budget,
                                      std::uint64_t seed, std::int64_t number) {
  std::vector<Variant> variants = variants_of(contract);
  RandomChoices(rc::Random({seed, 0, 6, 0})).shuffle(variants);
  const Variant& variant = variants.at(number);
  Contract own = contract;
  own.scaled_formats = {variant.format};
  Case c;
  for (const bool is_decode : {true, false}) {
    for (const bool heads_outside : {false, true}) {
      if (heads_outside && variant.heads.kv == 1) continue;
      Outline outline = draw_outline(choices, own, variant, is_decode);
      if (!go_together(own, outline.features) || !fit_to_budget(choices, own, budget, outline)) continue;
      if (auto call = draw_in_order(choices, own, budget, outline, heads_outside))
        c.calls.push_back(*std::move(call));
    }
  }
  return !c.calls.empty() && is_valid(c) && !violation(contract, c) ? std::optional(c) : std::nullopt;
}

}  // namespace attnfuzz::attention
