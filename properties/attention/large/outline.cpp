#include "properties/attention/large/outline.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// The first page id that needs more than 16 bits.
constexpr int kLargePool = 1 << 16;

// A narrow head takes as long as this many columns of Q and V together, because tiles are padded.
constexpr int kFewestColumns = 128;
// The harness spends as long on one page id, or one entry of a mask, as on this many elements.
constexpr double kElementsPerPage = 128;
constexpr double kElementsPerMaskEntry = 2;

constexpr std::array kExclusivePairs = [] {
  using enum Feature;
  return std::to_array<FeaturePair>({{packed, paged},
                                     {bool_mask, additive_mask},
                                     {bool_mask, tree},
                                     {additive_mask, tree},
                                     {broadcast_mask, tree},
                                     {top_left, tree},
                                     {top_left, expired_pages},
                                     {graph, stream},
                                     {append, broadcast_kv},
                                     {cache_layout, fused_kv},
                                     {mla_absorbed, mla},
                                     {mla_absorbed, append},
                                     {mla_absorbed, fused_kv},
                                     {mla_absorbed, broadcast_kv},
                                     {mla_absorbed, descale_per_head}});
}();

/// `others` has the most rows and keys that each request but the leading one may have.
bool is_affordable_with(const Contract& contract, const Budget& budget, const Outline& outline,
                        const Request& others) {
  using enum LengthRule;
  const Features features = outline.features;
  const bool is_paged = features.has(Feature::paged);
  const bool is_dense = contract.form != Form::thd;
  const bool is_square = contract.lengths.has(q_equals_kv);
  const bool alike_rows =
      is_dense || contract.lengths.has(same_q) || (is_square && contract.lengths.has(same_kv));
  const bool alike_keys =
      contract.lengths.has(same_kv) || (is_dense && !is_paged) || (is_square && alike_rows);
  const auto rounded = [&](int length, int multiple) {
    return static_cast<double>(
        round_up(length, is_square ? std::lcm(contract.q_len_multiple, contract.kv_len_multiple) : multiple));
  };
  const double rows = rounded(outline.rows.value, contract.q_len_multiple);
  const double keys = rounded(outline.keys.value, contract.kv_len_multiple);
  const double other_rows = alike_rows ? rows : rounded(others.q_len, contract.q_len_multiple);
  const double other_keys = std::max(alike_keys ? keys : rounded(others.kv_len, contract.kv_len_multiple),
                                     std::min(other_rows, keys));
  const double more = outline.batch.value - 1;
  const double q_heads = outline.kv_heads.value * outline.group.value;
  const double columns = outline.qk_size + outline.v_size;

  // These are whole numbers, or else far beyond any budget, so all machines agree on the comparisons.
  const double work = ((rows + budget.row_padding) * (keys + 16) +
                       more * (other_rows + budget.row_padding) * (other_keys + 16)) *
                      q_heads * std::max<double>(columns, kFewestColumns);
  const double pages =
      is_paged ? std::ceil(keys / outline.page_size) + more * std::ceil(other_keys / outline.page_size) : 0;
  const double slots = is_paged ? pages * outline.page_size : keys + more * other_keys;
  const bool has_mask =
      !(features & Features{Feature::bool_mask, Feature::additive_mask, Feature::tree}).empty();
  const double mask = has_mask ? (more + 1) * q_heads * rows * keys : 0;
  const double table = is_paged ? (more + 1) * std::ceil(keys / outline.page_size) : 0;
  const double elements = (slots * outline.kv_heads.value + (rows + more * other_rows) * q_heads) * columns +
                          pages * kElementsPerPage + (mask + table) * kElementsPerMaskEntry;
  const double pool = 2.0 * kLargePool * outline.page_size * outline.kv_heads.value * columns;
  const auto most_span = static_cast<double>(contract.has(Feature::far_offsets) ? limits::kSpan : 1 << 30);
  return work <= static_cast<double>(budget.work) && elements <= static_cast<double>(budget.elements) &&
         mask <= kMostMaskEntries && table <= limits::kTableEntries / 4.0 &&
         (!outline.has_large_pool || pool <= most_span);
}

/// Draws the requests beside the leading one. They are copies, or have consecutive KV lengths so that an edge
/// falls on each offset within a tile, or have lengths of their own.
void draw_other_requests(Choices& choices, const Outline& outline, const Request& most, Call& call) {
  enum class Style { same, consecutive, scattered };
  const Style style =
      outline.is_mixed ? Style::scattered
                       : choices.pick({Style::same, Style::consecutive, Style::scattered, Style::scattered});
  DerivedChoices each(choices);
  for (int n = 0; Request & request : call.requests) {
    request.kv_len =
        style == Style::scattered
            ? draw_log_uniform(each, std::max(most.kv_len / (outline.is_mixed ? 4 : 256), 1), most.kv_len)
        : style == Style::same ? most.kv_len
                               : most.kv_len - n++ % most.kv_len;
    request.q_len = outline.is_prompt ? request.kv_len : most.q_len;
    if (outline.is_mixed) {
      const int chunk = draw_log_uniform(each, 1, most.q_len);
      request.q_len = std::min(each.pick({1, 1, 1, 4, chunk}), most.q_len);
    }
    if (most.q_len <= most.kv_len) request.q_len = std::min(request.q_len, request.kv_len);
  }
}

void draw_large_batch(Choices& choices, const Contract& contract, const Budget& budget,
                      const Outline& outline, Call& call) {
  Request most{.q_len = outline.rows.value, .kv_len = outline.keys.value};
  while (most.total_len() > 2 && !is_affordable_with(contract, budget, outline, most)) {
    int& longer = most.kv_len >= most.q_len ? most.kv_len : most.q_len;
    int& cut = outline.is_mixed && most.q_len > 8 ? most.q_len : longer;
    cut = std::max(cut * 3 / 4, 1);
    if (outline.is_prompt) most.q_len = most.kv_len = std::min(most.q_len, most.kv_len);
  }
  set_batch(contract, outline.batch.value, call);
  draw_other_requests(choices, outline, most, call);
  const std::size_t leading = choices.below(call.requests.size());
  Request& next = call.requests[(leading + 1) % call.requests.size()];
  if (outline.features.has(Feature::empty_requests)) next.q_len = next.kv_len = 0;
  if (outline.features.has(Feature::rows_without_keys)) {
    next.q_len = std::min(outline.rows.value, 2);
    next.kv_len = contract.has(Feature::empty_requests) ? 0 : 1;
  }
  call.requests[leading].q_len = outline.rows.value;
  call.requests[leading].kv_len = outline.keys.value;
  apply_limits(contract, call);
  if (outline.features.has(Feature::shared_pages)) draw_prefixes(choices, call);
}

/// The ids that are shifted lie around 2^16, or anywhere up to twice that.
void use_large_pool(Choices& choices, const Contract& contract, Call& call) {
  Call moved = call;
  const int used = call.placement.paging->pool_pages;
  shift_pages(choices,
              kLargePool + (choices.one_in(2) ? used / 2 + 4 : used + choices.between(0, kLargePool / 2)),
              moved);
  if (const Case c{{moved}}; is_valid(c) && !violation(contract, c)) call = std::move(moved);
}

}  // namespace

Features with_required(const Contract& contract, Features features) {
  using enum Feature;
  features = features | contract.always;
  if (features.has(broadcast_mask) && !features.has(bool_mask) && !features.has(additive_mask))
    features.set(contract.has(bool_mask) ? bool_mask : additive_mask);
  if (features.has(expired_pages) && !features.has(window) && !features.has(chunk))
    features.set(contract.has(window) ? window : chunk);
  if (!contract.has(packed)) features.set(paged);
  return with_prerequisites(contract, features);
}

bool go_together(const Contract& contract, Features features) {
  const auto has_both = [&](const FeaturePair& pair) {
    return features.has(pair[0]) && features.has(pair[1]);
  };
  return contract.features.has_all(features) && std::ranges::none_of(kExclusivePairs, has_both) &&
         std::ranges::none_of(kStageConflicts, has_both) && std::ranges::none_of(contract.apart, has_both);
}

void add_if_allowed(const Contract& contract, Features more, Features& features) {
  if (const Features all = with_required(contract, features | more); go_together(contract, all))
    features = all;
}

bool is_affordable(const Contract& contract, const Budget& budget, const Outline& outline) {
  return outline.rows.value <= contract.max_q_len && outline.keys.value <= contract.max_kv_len &&
         outline.batch.value <= (contract.has(Feature::several_requests) ? contract.max_batch : 1) &&
         outline.kv_heads.value * outline.group.value <= contract.max_heads &&
         is_affordable_with(contract, budget, outline, {.q_len = 1, .kv_len = 1});
}

bool fit_to_budget(Choices& choices, const Contract& contract, const Budget& budget, Outline& outline) {
  while (!is_affordable(contract, budget, outline)) {
    std::vector<Outline::Amount*> reducible;
    for (Outline::Amount* amount :
         {&outline.kv_heads, &outline.group, &outline.batch, &outline.rows, &outline.keys}) {
      if (amount->value > amount->floor && !(outline.is_prompt && amount == &outline.rows))
        reducible.push_back(amount);
    }
    if (reducible.empty()) return false;
    Outline::Amount& amount = *choices.pick(reducible);
    amount.value = amount.floor + (amount.value - amount.floor) / 2;
    if (outline.is_prompt) outline.rows.value = outline.keys.value;
  }
  return true;
}

int draw_log_uniform(Choices& choices, int low, int high) {
  const auto octave_of = [](int number) {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(number) - 1U));
  };
  const int top = 1 << choices.between(octave_of(low), octave_of(high));
  const int number = choices.between(std::max(low, top / 2 + 1), std::min(high, top));
  if (!choices.one_in(3)) return number;
  const int tile = std::min(choices.pick({16, 64, 128, 256, 1024, top}), top);
  const int edge = static_cast<int>(round_up(number, tile));
  return std::clamp(edge + choices.pick({0, 0, 1, -1}), low, high);
}

Call draw_from_outline(Choices& shared, Choices& choices, const Contract& contract, const Budget& budget,
                       const Outline& outline, const OptionsStep& set_options) {
  using enum Feature;
  // These follow from the sizes, so a call may have them without asking.
  constexpr Features kIncidental{several_requests, gqa,         rows_without_keys, empty_requests,
                                 permuted_pages,   far_offsets, v_head_size,       unsorted_lists};
  const Features features = outline.features;
  Contract narrow = contract;
  narrow.features = consistent(features | (contract.features & kIncidental));
  const Features forced_before = std::exchange(choices.forced, features);

  Call call{.dtype = outline.dtype,
            .heads = {outline.kv_heads.value * outline.group.value, outline.kv_heads.value, outline.qk_size,
                      outline.v_size},
            .broadcast_kv = features.has(broadcast_kv) && outline.kv_heads.value > 1,
            .v_in_k = features.has(mla_absorbed)};
  call.placement.form = contract.form;
  if (features.has(paged)) call.placement.paging = Paging{.page_size = outline.page_size};
  shared.forced = features;
  draw_fp8(shared, narrow, call);
  DerivedChoices for_splits(shared);
  // Triton compiles a kernel again whenever a stride or an address becomes, or stops being, a multiple of 16.
  std::optional<DerivedChoices> for_strides;
  if (contract.compiles_slowly()) for_strides.emplace(shared).forced = features;
  draw_large_batch(choices, narrow, budget, outline, call);
  set_options(narrow, call);
  draw_after_options(for_strides ? *for_strides : choices, choices, narrow, call);
  if (call.placement.splits > 0) call.placement.splits = draw_splits(for_splits, narrow, call);
  if (features.has(graph)) call.placement.launch = Launch::graph;
  conform_pairs(call, narrow);
  drop_oversized_layouts(call, contract);
  if (outline.has_large_pool && call.placement.paging) use_large_pool(choices, contract, call);
  choices.forced = forced_before;
  return call;
}

}  // namespace attnfuzz::attention
