#include "properties/attention/shrink/stage_edits.hpp"

#include <algorithm>

namespace attnfuzz::attention {
namespace {

void repair_scaled_layouts(Call& call) {
  Placement& placement = call.placement;
  const bool is_at_page_end = call.scaled->format.place == ScalePlace::page_end;
  if (is_at_page_end || placement.cache == CacheLayout::vllm_v0) placement.cache.reset();
  if (is_at_page_end) placement.fused_kv = false;
  for (Layout* layout : {&placement.k, &placement.v}) {
    if (layout->pad[Axis::column] > 0 || (!layout->order.empty() && layout->order.back() != Axis::column))
      *layout = {};
    if (!is_at_page_end) continue;
    const std::int64_t between_pages = layout->pad[Axis::page];
    *layout = {.offset = layout->offset};
    layout->pad[Axis::page] = between_pages;
  }
}

void simpler_lists(const KeyLists& lists, const Contract& contract, Edits& edits) {
  const auto add = [&](const std::function<void(KeyLists&)>& edit) {
    edits.emplace_back([edit](Call& c) {
      if (c.lists) edit(*c.lists);
    });
  };
  // The entries change with the width, so each width is tried with a few seeds.
  for (const int wanted : {1, 2, 4, lists.width / 2, lists.width * 3 / 4, lists.width - 1}) {
    const int width = contract.list_widths.nearest(wanted);
    for (const std::uint32_t seed : {lists.seed, 0U, 1U, 2U}) {
      if (width >= lists.width) break;
      add([=](KeyLists& l) {
        l.width = std::min(l.width, width);
        l.seed = seed;
      });
    }
  }
  add([](KeyLists& l) { l.gaps = Gaps::none; });
  add([](KeyLists& l) { l.invalid = InvalidEntry::minus_one; });
  add([](KeyLists& l) { l.empty_rows = false; });
  add([](KeyLists& l) { l.seed = 0; });
}

}  // namespace

void remove_stage(Call& call, Feature feature) {
  using enum Feature;
  switch (feature) {
    case key_lists: call.lists.reset(); return;
    case list_gaps:
      call.lists->gaps = call.lists->lengths == ListLengths::none ? Gaps::trailing : Gaps::none;
      return;
    case unsorted_lists: call.lists->sorted = true; return;
    case list_repeats: call.lists->repeats = false; return;
    case topk_length: call.lists->lengths = ListLengths::none; return;
    case topk_length_per_row: call.lists->lengths = ListLengths::per_request; return;
    case block_lists: call.lists->block = {}; return;
    case max_logits: call.placement.with_max_logits = false; return;
    case scaled_kv: call.scaled.reset(); return;
    case rotary: call.rotary.reset(); return;
    case rotary_interleaved: call.rotary->interleaved = false; return;
    case partial_rotary:
      call.rotary->size = call.heads.qk_size % kRotaryStep == 0 ? call.heads.qk_size : 0;
      return;
    case cache_batch_idx: call.placement.spare_requests = 0; return;
    case cache_leftpad: call.placement.left_pad = 0; return;
    default: return;
  }
}

void repair_stages(Call& call) {
  Placement& placement = call.placement;
  if (call.rotary && call.rotary->size > call.heads.qk_size)
    call.rotary->size = call.heads.qk_size / kRotaryStep * kRotaryStep;
  if (call.rotary && (call.rotary->size == 0 || !call.append)) call.rotary.reset();
  if (!call.lists) placement.with_max_logits = false;
  if (placement.paging) placement.spare_requests = placement.left_pad = 0;
  if (call.scaled && !misfit(call, call.scaled->format).empty()) call.scaled.reset();
  if (!call.scaled) return;
  if (call.v_in_k) call.scaled->v_descale = call.scaled->k_descale;
  repair_scaled_layouts(call);
}

void simpler_stages(const Call& call, const Contract& contract, Edits& edits) {
  if (call.lists) simpler_lists(*call.lists, contract, edits);
  for (const auto count : {&Placement::spare_requests, &Placement::left_pad}) {
    if (call.placement.*count > 1)
      edits.emplace_back([count](Call& c) { c.placement.*count = std::min(c.placement.*count, 1); });
  }
  if (call.rotary) {
    edits.emplace_back([](Call& c) {
      if (c.rotary) c.rotary->angles = Angles::quarter_turns;
    });
  }
  if (!call.scaled) return;
  // A fault that the first format has too is not one of the call's own.
  edits.emplace_back([first = contract.scaled_formats](Call& c) {
    if (c.scaled && !first.empty() && misfit(c, first.front()).empty()) c.scaled = Scaled{first.front()};
  });
  edits.emplace_back([](Call& c) {
    if (c.scaled) c.scaled = Scaled{c.scaled->format};
  });
}

}  // namespace attnfuzz::attention
