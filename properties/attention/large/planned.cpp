// Calls that have the features and size classes which a row of the covering plan asks for.
#include <algorithm>

#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/attention/large/outline.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

struct Range {
  int low;
  int high;
};

std::optional<int> smallest_in(const Sizes& sizes, Range range) {
  const auto listed = std::ranges::lower_bound(sizes.listed, range.low);
  const int size =
      listed != sizes.listed.end() ? *listed : static_cast<int>(round_up(range.low, sizes.multiple_of));
  return size <= range.high && sizes.has(size) ? std::optional(size) : std::nullopt;
}

/// The items of a row, sorted by what they are about.
struct Wish {
  Wish(const Contract& contract, const Items& items) {
    for (const Item item : items) {
      if (item >= kFirstFeatureItem) {
        features.set(static_cast<Feature>(item - kFirstFeatureItem));
      } else if (item >= kFirstDtypeItem) {
        dtype = static_cast<Dtype>(item - kFirstDtypeItem);
      } else {
        const auto& [quantity, low, high] = kSizeClasses.at(item);
        if (quantity == Quantity::page_size || quantity == Quantity::page_id) features.set(Feature::paged);
        Range& range = (*this)[quantity];
        range = {low, std::min(high, range.high)};
      }
    }
    if (has_large_pool()) features.set(Feature::permuted_pages);
    // MLA may be the only way to reach a class of head sizes.
    const Range sizes = (*this)[Quantity::head_dim];
    for (const auto& [feature, heads] :
         {std::pair{Feature::mla, kMlaHeads}, {Feature::mla_absorbed, contract.absorbed_shape()}}) {
      if (contract.has(feature) && heads.qk_size >= sizes.low && heads.qk_size <= sizes.high &&
          !smallest_in(contract.head_dims, sizes))
        features.set(feature);
    }
    features = with_required(contract, features);
  }

  Range& operator[](Quantity quantity) { return ranges.at(static_cast<std::size_t>(quantity)); }
  bool has_large_pool() { return (*this)[Quantity::page_id].low > 0; }

  Features features;
  std::optional<Dtype> dtype;
  /// One for each Quantity. The last class of each ends at these values.
  std::array<Range, names(Quantity{}).size()> ranges{{{1, 131072},
                                                      {1, 131072},
                                                      {1, 512},
                                                      {1, 128},
                                                      {1, 128},
                                                      {1, 64},
                                                      {1, limits::kHeadSize},
                                                      {1, 1024},
                                                      {},
                                                      {}}};
};

/// Draws one of the `usual` sizes, or now and then any other. There must be a size in the range.
int draw_size_in(Choices& choices, const Sizes& sizes, Range range, std::initializer_list<int> usual) {
  std::vector<int> allowed;
  const bool is_usual = !choices.one_in(3);
  for (const int size : usual) {
    if (is_usual && size >= range.low && size <= range.high && sizes.has(size)) allowed.push_back(size);
  }
  if (!allowed.empty()) return choices.pick(allowed);
  for (int size = range.low; size <= range.high; ++size) {
    if (sizes.has(size)) allowed.push_back(size);
  }
  return choices.pick(allowed);
}

const Sizes& head_sizes_for(const Contract& contract, Features features) {
  return features.has(Feature::fp8_kv) && contract.fp8_head_dims ? *contract.fp8_head_dims
                                                                 : contract.head_dims;
}

bool has_mla_shape(Features features) {
  return features.has(Feature::mla) || features.has(Feature::mla_absorbed);
}

bool set_fewest_heads(const Contract& contract, Wish& wish, Outline& outline) {
  const Features features = wish.features;
  const Range heads = wish[Quantity::q_heads];
  const bool is_absorbed = features.has(Feature::mla_absorbed);
  int group = std::max(wish[Quantity::group].low, is_absorbed ? heads.low : 1);
  if (is_absorbed) group = smallest_in(contract.absorbed_heads, {group, heads.high}).value_or(heads.high + 1);
  const bool needs_two = features.has(Feature::broadcast_kv) || features.has(Feature::descale_per_head);
  const int kv = std::max(static_cast<int>(ceil_div(heads.low, group)), needs_two ? 2 : 1);
  outline.group = {group, group};
  outline.kv_heads = {kv, kv};
  if (group > (contract.has(Feature::gqa) ? wish[Quantity::group].high : 1) || kv * group > heads.high)
    return false;

  const Range sizes = wish[Quantity::head_dim];
  const Heads shape = is_absorbed ? contract.absorbed_shape() : kMlaHeads;
  const std::optional<int> size =
      has_mla_shape(features) ? shape.qk_size : smallest_in(head_sizes_for(contract, features), sizes);
  if (!size || *size < sizes.low || *size > sizes.high) return false;
  outline.qk_size = *size;
  outline.v_size = has_mla_shape(features) ? shape.v_size : *size;
  return true;
}

bool set_shortest_lengths(const Contract& contract, Wish& wish, Outline& outline) {
  using enum Feature;
  const Features features = wish.features;
  Range& rows = wish[Quantity::q_len];
  Range& keys = wish[Quantity::kv_len];
  Range& batch = wish[Quantity::batch];
  const bool has_mask = features.has(bool_mask) || features.has(additive_mask);
  const bool hides_keys =
      !(features & Features{causal, right_window, chunk}).empty() && !features.has(top_left);
  outline.is_prompt = contract.lengths.has(LengthRule::q_equals_kv);
  if (outline.is_prompt || contract.lengths.has(LengthRule::q_within_kv) || features.has(append) ||
      ((hides_keys || features.has(tree)) && !contract.has(rows_without_keys))) {
    keys.low = std::max(keys.low, rows.low);
    rows.high = std::min(rows.high, keys.high);
  }
  if (features.has(expired_pages)) keys.low = std::max(keys.low, rows.low + 2 * outline.page_size);
  if (outline.is_prompt) rows = keys = {keys.low, rows.high};
  rows.low = static_cast<int>(round_up(rows.low, contract.q_len_multiple));
  keys.low = static_cast<int>(round_up(keys.low, contract.kv_len_multiple));
  if (features.has(rows_without_keys) && contract.has_alike_requests() && !has_mask && hides_keys) {
    rows.low = std::max(rows.low, keys.low + 1);
    keys.high = std::min(keys.high, rows.low - 1);
  }
  if (features.has(shared_pages) || features.has(empty_requests) ||
      (features.has(rows_without_keys) && !has_mask && !(hides_keys && rows.low > keys.high)))
    batch.low = std::max(batch.low, 2);
  outline.rows = {rows.low, rows.low};
  outline.keys = {keys.low, keys.low};
  outline.batch = {batch.low, batch.low};
  return rows.low <= rows.high && keys.low <= keys.high && batch.low <= batch.high;
}

/// Returns the cheapest call that has the wished items, if there is one, and narrows the ranges to suit it.
std::optional<Outline> frugal_outline(const Contract& contract, Wish& wish) {
  Outline outline{.features = wish.features,
                  .dtype = wish.dtype.value_or(Dtype{}),
                  .has_large_pool = wish.has_large_pool()};
  if (!go_together(contract, wish.features)) return std::nullopt;
  if (wish.features.has(Feature::paged)) {
    // Pages of about 16 keys are the cheapest, because they need few ids and waste few slots.
    const Range range = wish[Quantity::page_size];
    std::optional<int> size =
        smallest_in(contract.page_sizes, {std::clamp(8, range.low, range.high), range.high});
    if (!size) size = smallest_in(contract.page_sizes, range);
    if (!size) return std::nullopt;
    outline.page_size = *size;
  }
  const bool exists =
      set_fewest_heads(contract, wish, outline) && set_shortest_lengths(contract, wish, outline);
  return exists ? std::optional(outline) : std::nullopt;
}

void draw_planned_heads(Choices& choices, const Contract& contract, Wish& wish, Outline& outline) {
  const Features features = wish.features;
  const Sizes& sizes = head_sizes_for(contract, features);
  if (features.has(Feature::paged))
    outline.page_size =
        draw_size_in(choices, contract.page_sizes, wish[Quantity::page_size], {1, 16, 64, 128, 256});
  if (!has_mla_shape(features)) {
    outline.qk_size = outline.v_size =
        draw_size_in(choices, sizes, wish[Quantity::head_dim], {16, 32, 64, 128, 256, 512});
    for (int tries = 0; tries < 8 && features.has(Feature::v_head_size) && outline.v_size == outline.qk_size;
         ++tries)
      outline.v_size = draw_size_in(choices, sizes, {1, limits::kHeadSize}, {32, 64, 128, 256, 512});
  }
  const Range heads{wish[Quantity::q_heads].low, std::min(wish[Quantity::q_heads].high, contract.max_heads)};
  const int fewest_kv =
      features.has(Feature::broadcast_kv) || features.has(Feature::descale_per_head) ? 2 : 1;
  const int most_group =
      contract.has(Feature::gqa) ? std::min(wish[Quantity::group].high, heads.high / fewest_kv) : 1;
  const int group = draw_size_in(choices, {.max = most_group}, {outline.group.value, most_group},
                                 {1, 2, 4, 8, 12, 16, 32, 64});
  const int kv = std::max(static_cast<int>(ceil_div(heads.low, group)), fewest_kv);
  if (kv * group > heads.high) return;
  outline.group = {group, group};
  outline.kv_heads = {features.has(Feature::mla_absorbed) ? 1 : choices.between(kv, heads.high / group), kv};
  // Fitting would give each row of a configuration its own number of heads, and so its own compilation.
  if (contract.compiles_slowly()) outline.kv_heads.value = kv;
}

void draw_planned_lengths(Choices& choices, const Contract& contract, Wish& wish, Outline& outline) {
  const auto draw = [&](Quantity quantity, int most) {
    return draw_log_uniform(choices, wish[quantity].low,
                            std::max(std::min(wish[quantity].high, most), wish[quantity].low));
  };
  outline.keys.value = draw(Quantity::kv_len, contract.max_kv_len);
  // The rows exceed the keys only if their classes demand it.
  outline.rows.value = draw(Quantity::q_len, std::min(contract.max_q_len, outline.keys.value));
  outline.batch.value = draw(Quantity::batch, contract.max_batch);
  const Range rows = wish[Quantity::q_len];
  const bool may_be_prompt = outline.keys.floor >= rows.low && outline.keys.value <= rows.high;
  outline.is_prompt = outline.is_prompt || (may_be_prompt && choices.one_in(2));
  if (outline.is_prompt) outline.rows.value = outline.keys.value;
  outline.is_mixed = !outline.is_prompt && choices.one_in(3);
}

Call draw_planned_call(const Contract& contract, const Budget& budget, const Items& items, Choices& shared,
                       Choices& own) {
  Wish wish(contract, items);
  std::optional<Outline> frugal = frugal_outline(contract, wish);
  if (!frugal || !is_affordable(contract, budget, *frugal)) return draw_call(own, contract, Size::tiny);
  frugal->dtype = wish.dtype.value_or(shared.pick(contract.dtypes.members()));
  const int typical_length = draw_log_uniform(shared, 2, 4096);
  DerivedChoices configuration(shared);

  Outline outline = *frugal;
  draw_planned_heads(shared, contract, wish, outline);
  draw_planned_lengths(own, contract, wish, outline);
  if (!fit_to_budget(own, contract, budget, outline)) {
    const int v_size =
        outline.v_size != outline.qk_size && !has_mla_shape(wish.features) ? outline.v_size : 0;
    outline = *frugal;
    if (v_size > 0) outline.v_size = v_size;
    if (!is_affordable(contract, budget, outline)) outline = *frugal;
  }
  return draw_from_outline(
      configuration, own, contract, budget, outline, [&](const Contract& narrow, Call& call) {
        // Pages expire only behind a short window. Otherwise the options suit the lengths, unless calls share
        // them.
        std::optional<int> length;
        if (calls_per_configuration(contract) > 1) length = typical_length;
        if (wish.features.has(Feature::expired_pages))
          length = length ? 16 : std::max((outline.keys.value - outline.rows.value) / 4, 2);
        draw_options(configuration, narrow, call, length);
        draw_per_head(own, call);
      });
}

}  // namespace

std::optional<PlanRules> plan_rules(const Contract& contract, const RunScale& scale) {
  PlanRules rules{.rows_per_configuration = calls_per_configuration(contract)};
  for (Item item = 0; item < kFirstDtypeItem; ++item) {
    rules.items.push_back(item);
    using enum Quantity;
    if (EnumSet{q_len, kv_len, batch, page_id}.has(kSizeClasses.at(item).quantity))
      rules.varying.push_back(item);
  }
  for (const Dtype dtype : contract.dtypes.members()) rules.items.push_back(item_of(dtype));
  constexpr Features kNotCompiled{Feature::empty_requests, Feature::rows_without_keys,
                                  Feature::permuted_pages, Feature::shared_pages,
                                  Feature::stream,         Feature::spare_tokens};
  for (const Feature feature : (contract.features - kUnpairedFeatures).members()) {
    rules.items.push_back(item_of(feature));
    if (kNotCompiled.has(feature)) rules.varying.push_back(item_of(feature));
  }
  rules.may_combine = [contract, budget = scale.usual](const Items& items) {
    Wish wish(contract, items);
    const std::optional<Outline> outline = frugal_outline(contract, wish);
    return outline && is_affordable(contract, budget, *outline);
  };
  rules.realise = [contract, budget = scale.usual](const Items& items, Choices& shared, Choices& own) {
    return attnfuzz::Case(Case{{draw_planned_call(contract, budget, items, shared, own)}});
  };
  return rules;
}

}  // namespace attnfuzz::attention
