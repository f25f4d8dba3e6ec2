// Calls as real models make them: each has a model's heads and options, a phase of serving, and a length.
#include <algorithm>
#include <bit>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/attention/large/outline.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::attention {
namespace {

enum class Serving { decode, drafts, chunk, prefill, mixed };
/// Most calls of an engine are decodes, which are also the cheapest to check.
constexpr std::array kServingTurns{Serving::decode,  Serving::chunk,  Serving::decode, Serving::drafts,
                                   Serving::prefill, Serving::decode, Serving::mixed};

// The KV lengths lie in octaves from 2^7 to 2^17.
constexpr int kFirstOctave = 7;
constexpr int kOctaves = 10;

// These periods have no factor in common with the numbers of phases and octaves.
constexpr std::int64_t kCallsPerRareBudget = 17;
constexpr std::int64_t kCallsPerHugeContext = 121;
/// The contexts that models are advertised with. Each is decoded with a few more keys than that.
constexpr std::array kHugeContexts{1 << 20, 1 << 22, 1 << 21, 10'000'000};
constexpr Budget kHugeBudget{std::int64_t{1} << 38, std::int64_t{3} << 29};

/// Prefers the models that the contract takes as they are, unless that leaves too few.
std::vector<Model> models_for(const Contract& contract) {
  constexpr std::size_t kFewestModels = 4;
  std::vector<Model> exact;
  std::vector<Model> all;
  for (const Model& model : real_models()) {
    const Model own = all.emplace_back(adapted(contract, model));
    if (have_same_sizes(own.heads, model.heads)) exact.push_back(own);
  }
  return exact.size() < kFewestModels ? all : exact;
}

/// Tensor parallelism divides the query heads. It divides the KV heads too, and replicates them once it
/// cannot.
Heads cut_for_parallelism(Choices& choices, Heads heads) {
  for (int ways = choices.pick({1, 1, 1, 2, 4, 8, 16}); ways > 1 && heads.q % 2 == 0; ways /= 2) {
    if (heads.kv % 2 != 0 && heads.kv > 1) break;
    heads.q /= 2;
    heads.kv = std::max(heads.kv / 2, 1);
  }
  return heads;
}

/// Draws what stays the same while one engine serves one model.
Outline draw_deployment(Choices& choices, const Contract& contract, const Model& model) {
  using enum Feature;
  const Heads heads = cut_for_parallelism(choices, model.heads);
  Outline outline{.qk_size = heads.qk_size,
                  .v_size = heads.v_size,
                  .kv_heads = {heads.kv},
                  .group = {heads.group(), heads.group()}};
  const Dtype usual = choices.pick({Dtype::bf16, Dtype::bf16, Dtype::fp16});
  const Dtype any = choices.pick(contract.dtypes.members());
  outline.dtype = model.dtype.value_or(contract.dtypes.has(usual) ? usual : any);

  Features& features = outline.features = with_required(contract, {});
  const auto offer = [&](Features more, int one_in) {
    if (choices.one_in(one_in)) add_if_allowed(contract, more, features);
  };
  if (model.is_absorbed) offer({mla_absorbed}, 1);
  if (have_same_sizes(heads, kMlaHeads)) offer({mla}, 1);
  for (const Feature feature : model.features().members()) offer({feature}, 1);
  if (model.is_decoder && !choices.one_in(4))
    offer({contract.has(permuted_pages) ? permuted_pages : paged}, 1);
  const bool fits_fp8 =
      !contract.fp8_head_dims || model.is_absorbed ||
      (contract.fp8_head_dims->has(heads.qk_size) && contract.fp8_head_dims->has(heads.v_size));
  if (fits_fp8) offer({contract.has(descale) ? descale : fp8_kv}, 4);
  if (features.has(fp8_kv)) offer({fp8_qkv}, 2);
  for (const Feature feature : {lse, graph}) offer({feature}, 4);
  offer({strides}, 2);
  for (const Feature feature : {splits, bool_mask, additive_mask, append}) offer({feature}, 8);
  for (const Feature feature : {key_lists, scaled_kv, rotary}) {
    if (contract.has(feature)) offer({feature}, 2);
  }
  if (!features.has(paged)) return outline;
  for (const Feature feature : {cache_layout, shared_pages}) offer({feature}, 3);
  if (features.has(window)) offer({expired_pages}, 2);
  outline.page_size = contract.page_sizes.nearest(choices.pick({16, 16, 16, 16, 1, 32, 64, 64, 128, 256}));
  outline.has_large_pool = contract.has(permuted_pages) && choices.one_in(2);
  return outline;
}

void draw_step(Choices& choices, const Contract& contract, const Model& model, Serving phase, int keys,
               Outline& outline) {
  keys = std::min({keys, model.context, contract.max_kv_len});
  int rows = 1;
  if (phase == Serving::drafts) rows = choices.between(2, 8);
  if (phase == Serving::chunk || phase == Serving::mixed) rows = draw_log_uniform(choices, 9, 8192);
  outline.is_prompt = phase == Serving::prefill || contract.lengths.has(LengthRule::q_equals_kv);
  outline.is_mixed = phase == Serving::mixed;
  rows = std::min(rows, keys);
  if (!model.is_decoder && !outline.is_prompt) {
    // An image's tokens attend either to each other, or to a short text.
    outline.is_prompt = !choices.one_in(3);
    rows = keys;
    if (!outline.is_prompt) keys = std::min(choices.pick({77, 77, 226, 256, 512}), contract.max_kv_len);
  }
  if (outline.is_prompt) rows = keys = std::min(keys, contract.max_q_len);
  outline.rows = {std::min(rows, contract.max_q_len), std::min({rows, 9, contract.max_q_len})};
  outline.keys = {keys, keys};
  const int most_requests = contract.has(Feature::several_requests) ? contract.max_batch : 1;
  const int batch =
      choices.one_in(8) ? 1 : draw_log_uniform(choices, 2, rows <= 8 || outline.is_mixed ? 256 : 16);
  outline.batch = {std::min(batch, most_requests), std::min({batch, 2, most_requests})};
}

/// Fitting first cuts the KV heads, the batch and the chunk. If that is not enough, more must give way.
void fit_serving_call(Choices& choices, const Contract& contract, const Budget& budget, Outline& outline) {
  const Budget unlimited{INT64_MAX, INT64_MAX};
  Outline smallest = outline;
  smallest.kv_heads.value = smallest.group.value = smallest.batch.value = smallest.rows.value =
      smallest.keys.value = 1;
  if (!is_affordable(contract, unlimited, smallest)) outline.has_large_pool = false;
  if (outline.group.value > contract.max_heads) outline.group.floor = 1;
  // Other heads may mean another compilation, so there the lengths give way first.
  if (Outline same_heads = outline; contract.compiles_slowly()) {
    same_heads.kv_heads.floor = same_heads.kv_heads.value;
    same_heads.keys.floor = std::max(same_heads.keys.value / 16, 1);
    if (fit_to_budget(choices, contract, budget, same_heads)) outline = same_heads;
  }
  std::vector<Outline::Amount*> giving_way{&outline.keys, &outline.batch, &outline.group};
  if (!outline.is_prompt) choices.shuffle(giving_way);
  giving_way.push_back(&outline.rows);
  for (Outline::Amount* amount : giving_way) {
    if (fit_to_budget(choices, contract, budget, outline)) break;
    amount->floor = amount == &outline.keys ? std::min(outline.keys.value, 1 << kFirstOctave) : 1;
  }
  if (fit_to_budget(choices, contract, budget, outline)) return;
  outline.keys.floor = 1;
  fit_to_budget(choices, contract, budget, outline);
}

Call draw_served(Choices& shared, Choices& choices, const Contract& contract, const Budget& budget,
                 const Model& model, Outline outline) {
  DerivedChoices configuration(shared);
  Budget of_leader = budget;
  // The decodes beside a prompt have long histories too.
  if (outline.is_mixed) of_leader.work /= 4;
  fit_serving_call(choices, contract, of_leader, outline);
  // A top-left causal mask is only for whole prompts, and a single row needs no causal mask.
  const bool has_history = outline.rows.value != outline.keys.value;
  const bool is_needless = outline.rows.value == 1 && !contract.compiles_slowly() && choices.one_in(3);
  const Features causal = with_required(contract, outline.features | Features{Feature::causal});
  if (model.is_decoder && !is_needless && !(has_history && causal.has(Feature::top_left)) &&
      go_together(contract, causal))
    outline.features = causal;
  return draw_from_outline(configuration, choices, contract, budget, outline,
                           [&](const Contract& narrow, Call& call) {
                             draw_options(configuration, narrow, call);
                             Options& options = call.options;
                             if (options.window_left >= 0 && model.window > 0)
                               options.window_left = model.window - 1;
                             if (options.chunk > 0 && model.chunk > 0) options.chunk = model.chunk;
                             if (options.softcap > 0 && model.softcap > 0) options.softcap = model.softcap;
                             if (options.scale && model.scale > 0) options.scale = model.scale;
                           });
}

Call draw_huge_context(Choices& choices, const Contract& contract, const RunScale& scale,
                       std::int64_t number) {
  const int context = kHugeContexts.at(number % kHugeContexts.size());
  const int size = context > 1 << 22 ? 64 : 128;
  Model model =
      adapted(contract, {.heads = {choices.pick({1, 2, 4}), 1, size, size}, .context = limits::kLength});
  model.heads.q = std::min(model.heads.q, model.heads.group());
  model.heads.kv = 1;
  Contract plain = contract;
  plain.features = consistent(contract.features & with_required(contract, {Feature::causal, Feature::packed,
                                                                           Feature::gqa, Feature::lse}));
  Outline outline = draw_deployment(choices, plain, model);
  outline.page_size = contract.page_sizes.nearest(256);
  draw_step(choices, plain, model, Serving::drafts, context + choices.between(1, 1000), outline);
  outline.batch = {};
  outline.group.floor = 1;
  const std::int64_t work = outline.is_prompt ? scale.rare.work : std::min(kHugeBudget.work, scale.most_work);
  return draw_served(choices, choices, plain, {work, kHugeBudget.elements}, model, outline);
}

}  // namespace

Call draw_serving_call(Choices& choices, const Contract& contract, const RunScale& scale, std::uint64_t seed,
                       std::int64_t number) {
  const auto* like = std::any_cast<std::vector<Model>>(&scale.like);
  if (like == nullptr && !scale.is_slow && (number + 1) % kCallsPerHugeContext == 0)
    return draw_huge_context(choices, contract, scale, number / kCallsPerHugeContext);

  // Each lap goes through all the models in an order of its own.
  std::vector<Model> models = like != nullptr ? *like : models_for(contract);
  const auto deployment = static_cast<std::uint64_t>(number / calls_per_configuration(contract));
  RandomChoices(rc::Random({seed, deployment / models.size(), 3, 0})).shuffle(models);
  const Model& model = models[deployment % models.size()];
  RandomChoices shared(rc::Random({seed, deployment, 4, 0}));
  Outline outline = draw_deployment(shared, contract, model);

  // The numbers of phases and octaves have no common factor, so every 70 calls have every combination.
  const int octaves =
      std::clamp(static_cast<int>(std::bit_width(static_cast<unsigned>(model.context) - 1U)) - kFirstOctave,
                 1, like != nullptr ? 3 * kOctaves / 2 : kOctaves);
  const int top = 2 << (kFirstOctave + number % octaves);
  const int keys = draw_log_uniform(choices, top / 2 + 1, top);
  const Serving phase = octaves % std::ssize(kServingTurns) == 0
                            ? choices.pick(kServingTurns)
                            : kServingTurns.at(number % kServingTurns.size());
  draw_step(choices, contract, model, phase, keys, outline);
  const bool is_rare = (number + 1) % kCallsPerRareBudget == 0;
  return draw_served(shared, choices, contract, is_rare ? scale.rare : scale.usual, model, outline);
}

Call draw_mixed_serving_call(Choices& choices, const Contract& contract, const Budget& budget) {
  Model model = choices.pick(models_for(contract));
  model.is_decoder = true;
  Outline outline = draw_deployment(choices, contract, model);
  outline.features.set(Feature::graph, false);
  outline.has_large_pool = false;
  // Few models have these options, but each can select another kernel.
  for (const Feature feature : {Feature::softcap, Feature::alibi, Feature::sinks, Feature::lse}) {
    if (choices.one_in(3)) add_if_allowed(contract, {feature}, outline.features);
  }
  const int keys = draw_log_uniform(choices, 257, 1024);
  draw_step(choices, contract, model, Serving::mixed, keys, outline);
  outline.batch.value = outline.batch.floor = std::min(choices.between(2, 4), contract.max_batch);
  // The heads give way to the lengths, which decide how a kernel divides the batch. Query tiles usually have
  // 64 or 128 rows, and the prompt fills at least one of the smaller ones.
  outline.rows.value = std::min({choices.between(65, 160), outline.keys.value, contract.max_q_len});
  outline.rows.floor = outline.rows.value;
  outline.group.value = std::min(outline.group.value, choices.pick({1, 2, 4}));
  outline.group.floor = 1;
  return draw_served(choices, choices, contract, budget, model, outline);
}

Call draw_small_serving_call(Choices& choices, const Contract& contract, std::span<const Model> layers) {
  const Model& model = choices.pick(layers);
  Outline outline = draw_deployment(choices, contract, model);
  outline.features.set(Feature::graph, false);
  outline.has_large_pool = false;
  outline.rows = outline.keys = {std::min({8, contract.max_q_len, contract.max_kv_len})};
  return draw_served(choices, choices, contract,
                     {std::min<std::int64_t>(contract.max_work, 1 << 24), 1 << 24}, model, outline);
}

}  // namespace attnfuzz::attention
