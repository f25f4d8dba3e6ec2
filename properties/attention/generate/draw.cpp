#include "properties/attention/generate/draw.hpp"

#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/stages.hpp"

namespace attnfuzz::attention {
namespace {

int most_splits(const Contract& contract, const Call& call) {
  // Each split takes a copy of the output in the workspace.
  constexpr std::int64_t kMostPartialRows = 1 << 17;
  const Extents extents = extents_of(call);
  const std::int64_t rows = std::max<std::int64_t>(extents.q_rows + extents.batch, 1) * call.heads.q;
  return static_cast<int>(
      std::clamp<std::int64_t>(kMostPartialRows / rows, 1, std::min(contract.max_splits, 256)));
}

/// Draws new requests and values, and keeps the model's configuration as far as this contract allows.
Call draw_like(Choices& choices, const Contract& contract, Size size, const Call& model) {
  Call call = model;
  auto& paging = call.placement.paging;
  if (!paging && !contract.has(Feature::packed)) paging.emplace();
  if (paging) paging->page_size = contract.page_sizes.nearest(paging->page_size);
  draw_requests(choices, contract, size, call);
  for (Request& request : call.requests) {
    if (model.has_request_slopes()) request.slopes = model.requests.front().slopes;
  }
  draw_per_head(choices, call);
  draw_mask_entries(choices, contract, call);
  draw_list_entries(choices, contract, call);
  if (call.placement.splits > 0)
    call.placement.splits = std::min(call.placement.splits, most_splits(contract, call));
  conform(call, contract);
  draw_values(choices, call);
  if (paging) draw_pages(choices, contract, call);
  if (paging && !model.placement.paging) draw_layouts(choices, contract, call);
  call.placement.guard = choices.one_in(4) ? Guard::before : Guard::after;
  call.placement.launch =
      contract.has(Feature::stream) && choices.one_in(4) ? Launch::stream : Launch::default_stream;
  return call;
}

}  // namespace

void draw_all_but_shape(Choices& choices, const Contract& contract, Call& call) {
  draw_options(choices, contract, call);
  draw_after_options(choices, choices, contract, call);
}

void draw_after_options(Choices& for_strides, Choices& choices, const Contract& contract, Call& call) {
  using enum Feature;
  draw_descales(choices, contract, call);
  draw_mask(choices, contract, call);
  call.append = contract.has(append) && !call.v_in_k && choices.uses(append, 2);
  draw_stages(choices, contract, call);
  conform(call, contract);
  drop_a_huge_mask(call);
  draw_values(choices, call);

  Placement& placement = call.placement;
  if (contract.has(lse) && choices.mostly_uses(lse, 3)) placement.with_lse = true;
  if (contract.has(splits) && choices.uses(splits, 2))
    placement.splits = draw_splits(choices, contract, call);
  if (contract.has(stream) && choices.uses(stream, 4)) placement.launch = Launch::stream;
  if (placement.paging) draw_pages(choices, contract, call);
  draw_layouts(for_strides, choices, contract, call);
}

Size draw_size(Choices& choices, Size largest) {
  const int lot = choices.between(1, 32);
  return std::min(largest, lot > 27 ? Size::medium : Size::small);
}

int draw_splits(Choices& choices, const Contract& contract, const Call& call) {
  const int past_keys = extents_of(call).max_kv_len + 1;
  return std::min(most_splits(contract, call),
                  choices.pick({1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 33, 128, past_keys}));
}

Call draw_call(Choices& choices, const Contract& contract, Size size) {
  Call call;
  if (choices.model != nullptr) {
    call = draw_like(choices, contract, size, *choices.model);
  } else {
    draw_shape(choices, contract, size, call);
    draw_all_but_shape(choices, contract, call);
  }
  if (size <= Size::small && choices.one_in(24)) draw_far_offsets(choices, contract, call);
  conform_pairs(call, contract);
  return call;
}

Call draw_small_call(Choices& choices, const Contract& contract, Size largest) {
  const Size size = draw_size(choices, largest);
  return draw_call(choices, contract, size);
}

}  // namespace attnfuzz::attention
