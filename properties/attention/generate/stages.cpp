#include "properties/attention/generate/stages.hpp"

#include <algorithm>

#include "problem/attention/features_used.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/attention/shrink/stage_edits.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// The oracle copies each row's listed keys, so a generated call lists at most this many elements.
constexpr std::int64_t kMostGathered = std::int64_t{1} << 26;
constexpr int kMostListEntries = 1 << 22;

bool wants(Choices& choices, const Contract& contract, Feature feature, int one_in) {
  return contract.always.has(feature) || (contract.has(feature) && choices.uses(feature, one_in));
}

/// Returns the claimed head size nearest to `size` that the format fits, if there is one.
std::optional<int> fitting_size(const Contract& contract, const ScaledFormat& format, int size) {
  for (int distance = 0; distance < limits::kHeadSize; ++distance) {
    for (const int other : {size - distance, size + distance}) {
      if (contract.head_dims.has(other) && ScaledRows::misfit(format, other).empty()) return other;
    }
  }
  return std::nullopt;
}

/// Changes the head sizes and the page size so that the format fits, as far as the contract allows.
void fit_to_format(const Contract& contract, const ScaledFormat& format, Call& call) {
  if (misfit(call, format).empty()) return;
  for (int* size : {&call.heads.qk_size, &call.heads.v_size})
    *size = call.v_in_k ? *size : fitting_size(contract, format, *size).value_or(*size);
  if (misfit(call, format).empty() || !contract.has(Feature::paged)) return;
  auto& paging = call.placement.paging;
  const int size =
      contract.page_sizes.nearest(paging ? static_cast<int>(round_up(paging->page_size, 4)) : 16);
  paging = Paging{.page_size = size};
  assign_pages_in_order(call);
}

void use_format(const Contract& contract, const ScaledFormat& format, Call& call) {
  fit_to_format(contract, format, call);
  call.scaled = Scaled{format};
  if (!format.has_descale) return;
  call.scaled->k_descale = 0.3F;
  call.scaled->v_descale = call.v_in_k ? 0.3F : 1.7F;
}

void draw_scaled(Choices& choices, const Contract& contract, Call& call) {
  std::vector<ScaledFormat> formats = contract.scaled_formats;
  std::erase_if(formats, [&](const ScaledFormat& format) { return !misfit(call, format).empty(); });
  if (formats.empty() && !contract.always.has(Feature::scaled_kv) && !choices.forced.has(Feature::scaled_kv))
    return;
  use_format(contract, choices.pick(formats.empty() ? contract.scaled_formats : formats), call);
  if (!call.scaled->format.has_descale) return;
  call.scaled->k_descale = choices.pick({0.3F, 0.011F, 1.0F, 2.6F});
  call.scaled->v_descale = call.v_in_k ? call.scaled->k_descale : choices.pick({1.7F, 0.07F, 1.0F, 0.45F});
}

void draw_lists(Choices& choices, const Contract& contract, Call& call) {
  using enum Feature;
  KeyLists& lists = call.lists.emplace();
  if (wants(choices, contract, block_lists, 3)) lists.block = choices.pick(contract.list_blocks);
  const auto blocks = static_cast<int>(ceil_div(std::max(extents_of(call).max_kv_len, 1), lists.block.keys));
  const int any = draw_length(choices, call, std::min(blocks + 8, 2100));
  lists.width = contract.list_widths.nearest(blocks > 2048 ? choices.pick({2048, 2048, 512, any}) : any);
  if (wants(choices, contract, topk_length, 2))
    lists.lengths =
        wants(choices, contract, topk_length_per_row, 2) ? ListLengths::per_row : ListLengths::per_request;
  draw_list_entries(choices, contract, call);
}

void draw_rotary(Choices& choices, const Contract& contract, Call& call) {
  const int size = call.heads.qk_size;
  const int most = (size - 1) / kRotaryStep;
  const bool is_partial = size % kRotaryStep != 0 || wants(choices, contract, Feature::partial_rotary, 2);
  Rotary& rotary = call.rotary.emplace();
  rotary.size = is_partial && most > 0 ? kRotaryStep * choices.between(1, most) : size;
  rotary.interleaved = wants(choices, contract, Feature::rotary_interleaved, 2);
  rotary.angles = choices.one_in(3) ? Angles::any : Angles::quarter_turns;
  call.append = true;
  if (rotary.size % kRotaryStep != 0 || (rotary.size < size && !contract.has(Feature::partial_rotary)))
    call.rotary.reset();
}

/// Narrows the lists, and then drops rows, until the oracle can afford to gather their keys.
void limit_lists(const Contract& contract, Call& call) {
  const auto is_too_large = [&] {
    const Extents extents = extents_of(call);
    return gathered_elements(call) > kMostGathered ||
           extents.batch * extents.max_q_len / call.lists->block.rows * call.lists->width > kMostListEntries;
  };
  while (is_too_large()) {
    const int narrower = contract.list_widths.nearest(call.lists->width / 2);
    const int rows = extents_of(call).max_q_len;
    if (narrower < call.lists->width && (rows <= contract.q_len_multiple || call.lists->width < rows)) {
      call.lists->width = narrower;
    } else if (rows > contract.q_len_multiple && !contract.lengths.has(LengthRule::q_equals_kv)) {
      const auto fewer = static_cast<int>(round_up(rows / 2, contract.q_len_multiple));
      for (Request& request : call.requests) request.q_len = std::min(request.q_len, fewer);
    } else if (call.requests.size() > 1) {
      call.requests.resize(call.requests.size() / 2);
    } else {
      return;
    }
  }
}

}  // namespace

void draw_list_entries(Choices& choices, const Contract& contract, Call& call) {
  using enum Feature;
  if (!call.lists) return;
  KeyLists& lists = *call.lists;
  lists.seed = static_cast<std::uint32_t>(choices.below(1U << 16U));
  lists.gaps = lists.lengths == ListLengths::none && choices.one_in(2) ? Gaps::trailing : Gaps::none;
  if (wants(choices, contract, list_gaps, 2)) lists.gaps = choices.pick({Gaps::scattered, Gaps::leading});
  lists.invalid = contract.any_invalid_index && choices.one_in(2) ? choices.pick(every<InvalidEntry>())
                                                                  : InvalidEntry::minus_one;
  lists.repeats = wants(choices, contract, list_repeats, 4);
  lists.sorted = !choices.mostly_uses(unsorted_lists, 3);
  lists.empty_rows = wants(choices, contract, rows_without_keys, 5);
}

void draw_stages(Choices& choices, const Contract& contract, Call& call) {
  using enum Feature;
  call.scaled.reset();
  call.rotary.reset();
  call.lists.reset();
  Features wanted;
  for (const Feature feature : {scaled_kv, key_lists})
    wanted.set(feature, wants(choices, contract, feature, 2));
  // A contract may allow one of the two only with the other.
  wanted = with_prerequisites(contract, wanted) & contract.features;
  if (wanted.has(scaled_kv)) draw_scaled(choices, contract, call);
  if (wanted.has(key_lists)) draw_lists(choices, contract, call);
  call.placement.with_max_logits = call.lists && wants(choices, contract, max_logits, 2);
  if (!call.scaled && !call.lists && !call.v_in_k && wants(choices, contract, rotary, 2))
    draw_rotary(choices, contract, call);
}

void draw_cache_rows(Choices& choices, const Contract& contract, Call& call) {
  using enum Feature;
  Placement& placement = call.placement;
  placement.spare_requests = placement.left_pad = 0;
  if (placement.paging) return;
  if (wants(choices, contract, cache_batch_idx, 3)) placement.spare_requests = choices.pick({1, 1, 2, 5});
  if (!call.mask && !call.lists && !contract.lengths.has(LengthRule::same_kv) &&
      wants(choices, contract, cache_leftpad, 3))
    placement.left_pad =
        std::ssize(call.requests) * call.heads.kv > 1024 ? 1 : choices.pick({1, 3, 16, 37, 130, 300});
}

void add_stage(const Contract& contract, Feature feature, Call& call) {
  using enum Feature;
  const Features needed = with_prerequisites(contract, {feature});
  if (needed.has(key_lists) && !call.lists) call.lists = KeyLists{.width = contract.list_widths.nearest(12)};
  if (needed.has(rotary) && !call.rotary) {
    call.append = true;
    call.rotary = Rotary{call.heads.qk_size / kRotaryStep * kRotaryStep};
  }
  if (needed.has(scaled_kv) && !call.scaled && !contract.scaled_formats.empty())
    use_format(contract, contract.scaled_formats.front(), call);
  if (needed.has(packed)) call.placement.paging.reset();
  switch (feature) {
    case list_gaps: call.lists->gaps = Gaps::scattered; return;
    case list_repeats: call.lists->repeats = true; return;
    case topk_length: call.lists->lengths = std::max(call.lists->lengths, ListLengths::per_request); return;
    case topk_length_per_row: call.lists->lengths = ListLengths::per_row; return;
    case block_lists: call.lists->block = contract.list_blocks.front(); return;
    case max_logits: call.placement.with_max_logits = true; return;
    case rotary_interleaved: call.rotary->interleaved = true; return;
    case partial_rotary:
      call.rotary->size = std::max(call.heads.qk_size / 2 / kRotaryStep, 1) * kRotaryStep;
      return;
    case cache_batch_idx: call.placement.spare_requests = 2; return;
    case cache_leftpad: call.placement.left_pad = 11; return;
    default: return;
  }
}

void conform_stages(Call& call, const Contract& contract) {
  const Features required = contract.always & kStageFeatures;
  if (!has_stages(call) && required.empty()) return;
  for (const Feature feature : (required - stage_features(call)).members())
    add_stage(contract, feature, call);
  if (call.scaled && required.has(Feature::scaled_kv)) fit_to_format(contract, call.scaled->format, call);
  repair(call);
  if (call.lists) limit_lists(contract, call);
  for (const auto& [other, stage] : kStageConflicts) {
    if (features_used(call).has_all({other, stage}))
      remove_feature(call, contract.always.has(other) ? stage : other);
  }
}

}  // namespace attnfuzz::attention
