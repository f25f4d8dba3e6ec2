#include <algorithm>
#include <climits>
#include <numeric>

#include "problem/attention/shapes.hpp"
#include "problem/attention/validate.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/generate/stages.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/attention/shrink/stage_edits.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// Makes each request whose prefix comes from the first request share the pages that hold that prefix.
void share_prefix_pages(Call& call) {
  const int page_size = call.placement.paging->page_size;
  const Request& first = call.requests.front();
  for (Request& request : std::span(call.requests).subspan(1)) {
    if (first.prefix || !request.prefix || request.prefix->sequence != first.sequence) continue;
    const auto cached = [&](const Request& one) { return one.kv_len - (call.append ? one.q_len : 0); };
    const int common = std::min({request.prefix->len, cached(request), cached(first)});
    const int pages =
        common == request.kv_len && !call.append ? pages_needed(request, page_size) : common / page_size;
    std::copy_n(first.pages.begin(), pages, request.pages.begin());
  }
}

std::vector<std::int32_t> draw_page_order(Choices& choices, int pool) {
  std::vector<std::int32_t> ids(pool);
  std::iota(ids.begin(), ids.end(), 0);
  switch (choices.between(choices.forced.has(Feature::permuted_pages) ? 1 : 0, 7)) {
    case 0: break;
    case 1: std::rotate(ids.begin(), ids.begin() + 1, ids.end()); break;
    case 2: std::reverse(ids.begin(), ids.end()); break;
    case 3: {
      const int one = choices.between(0, pool - 1);
      std::swap(ids[one], ids[std::min(one + 1, pool - 1)]);
      break;
    }
    default: DerivedChoices(choices).shuffle(ids);
  }
  return ids;
}

int alignment_unit(const Contract& contract, const Call& call, Tensor tensor) {
  return tensor == Tensor::lse ? 1 : std::max(1, contract.alignment / element_bytes(call, tensor));
}

/// Pads the stride of the second-innermost axis so that every stride is aligned, whatever the head size.
void align_rows(const Contract& contract, Call& call, Tensor tensor) {
  Layout& layout = layout_of(call.placement, tensor);
  const std::vector<Axis> order = layout.order.empty() ? axes_of(call.placement, tensor) : layout.order;
  const Axis axis = order[order.size() - 2];
  if (order.back() != Axis::column) return;
  Call unbroadcast = call;
  unbroadcast.broadcast_kv = false;
  if (call.mask) unbroadcast.mask->broadcasting = Broadcasting::size_one;
  const std::int64_t pitch = geometry_of(unbroadcast, extents_of(call), tensor).strides[axis];
  layout.pad[axis] += round_up(pitch, alignment_unit(contract, call, tensor)) - pitch;
}

/// The views that a model passes without copying. They are alike for Q, K and V.
enum class View { transposed, slice_of_projection, slice_of_longer_buffer };

Layout layout_of_view(const Contract& contract, const Call& call, Tensor tensor, View view) {
  Layout layout{.order = axes_of(call.placement, tensor)};
  const auto token = std::ranges::find(layout.order, Axis::token);
  const auto head = std::ranges::find(layout.order, Axis::head);
  const Axis outside_tokens = token == layout.order.begin() ? Axis::token : *std::prev(token);
  const int unit = alignment_unit(contract, call, tensor);
  if (view == View::transposed || (view == View::slice_of_projection && head < token))
    std::iter_swap(token, head);
  // These stand for the heads of the other two tensors, and for a few more tokens, whatever their sizes.
  if (view == View::slice_of_projection)
    layout.pad[Axis::token] = round_up(std::int64_t{2} * call.heads.qk_size, unit);
  if (view == View::slice_of_longer_buffer)
    layout.pad[outside_tokens] = round_up(std::int64_t{8} * call.heads.qk_size, unit);
  if (layout.order == axes_of(call.placement, tensor)) layout.order.clear();
  return layout;
}

/// The page axis goes outermost. Otherwise each row would need its own granule of mapped memory.
void put_pages_outermost(Placement& placement) {
  for (Layout* layout : {&placement.k, &placement.v}) {
    const auto page = std::find(layout->order.begin(), layout->order.end(), Axis::page);
    if (page != layout->order.end()) std::rotate(layout->order.begin(), page, page + 1);
  }
}

void move_pages_far(Choices& choices, std::int64_t mark, Call& call) {
  put_pages_outermost(call.placement);
  shift_pages(choices, mark / std::max(page_pitch(call, Tensor::k), page_pitch(call, Tensor::v)), call);
}

/// Each stride stays below 2^31, because real kernels overflow in the product of a stride and an index.
void stretch_outer_axis(const Contract& contract, std::int64_t mark, Tensor tensor, Call& call) {
  constexpr int kMostGranules = 48;
  Layout& layout = layout_of(call.placement, tensor);
  const Axis outer = layout.order.empty() ? axes_of(call.placement, tensor).front() : layout.order.front();
  const std::int64_t size = geometry_of(call, extents_of(call), tensor).sizes[outer];
  if (outer == Axis::column || size < (outer == Axis::batch ? 3 : 4) || size > kMostGranules ||
      (call.broadcast_kv && outer == Axis::head))
    return;
  layout.pad[outer] += round_up(mark / (size - 1), alignment_unit(contract, call, tensor));
}

}  // namespace

Layout draw_layout(Choices& choices, const Contract& contract, const Call& call, Tensor tensor) {
  const int unit = alignment_unit(contract, call, tensor);
  const std::vector<Axis> axes = axes_of(call.placement, tensor);
  const bool free_columns =
      tensor == Tensor::lse || (contract.strided_columns && unit == 1 && choices.one_in(4));
  Layout layout;
  if (choices.one_in(2)) {
    layout.order.assign(axes.begin(), axes.end() - (free_columns ? 0 : 1));
    choices.shuffle(layout.order);
    if (!free_columns) layout.order.push_back(Axis::column);
    if (layout.order == axes) layout.order.clear();
  }
  for (const Axis axis : axes) {
    if (axis == Axis::column ? !free_columns || !choices.one_in(2) : !choices.one_in(3)) continue;
    layout.pad[axis] =
        axis == Axis::column ? choices.between(1, 2) : unit * choices.pick({1, 1, 2, 3, 5, 7, 8, 11, 13});
  }
  if (choices.one_in(3)) layout.offset = std::int64_t{unit} * choices.between(1, 9);
  return layout;
}

void shift_pages(Choices& choices, std::int64_t shift, Call& call) {
  put_pages_outermost(call.placement);
  int& pool = call.placement.paging->pool_pages;
  const std::int64_t first_far = choices.between(0, pool / 2);
  shift = std::min<std::int64_t>(shift, INT_MAX - pool) - choices.between(0, pool - 1);
  if (shift <= 0) return;
  for (Request& request : call.requests) {
    for (std::int32_t& page : request.pages) page += page >= first_far ? static_cast<std::int32_t>(shift) : 0;
  }
  pool += static_cast<int>(shift);
}

void draw_pages(Choices& choices, const Contract& contract, Call& call) {
  assign_pages_in_order(call);
  int& pool = call.placement.paging->pool_pages;
  pool = std::max(1, pool + choices.pick({0, 0, 1, 3, -1}));
  if (!contract.has(Feature::permuted_pages) || call.requests.empty()) return;
  const std::vector<std::int32_t> ids = draw_page_order(choices, pool);
  for (Request& request : call.requests) {
    for (std::int32_t& page : request.pages) page = ids[page];
  }
  if (contract.has(Feature::shared_pages)) share_prefix_pages(call);
}

void draw_layouts(Choices& choices, const Contract& contract, Call& call) {
  draw_layouts(choices, choices, contract, call);
}

void draw_layouts(Choices& for_strides, Choices& choices, const Contract& contract, Call& call) {
  Placement& placement = call.placement;
  placement.fused_kv = false;
  for (const Tensor tensor : every<Tensor>()) layout_of(placement, tensor) = {};
  const bool strided = contract.has(Feature::strides) && for_strides.mostly_uses(Feature::strides, 3);
  const auto unused = [&](Feature feature, std::initializer_list<int> counts) {
    return contract.has(feature) && choices.uses(feature, 3) ? choices.pick(counts) : 0;
  };
  placement.spare_tokens = unused(Feature::spare_tokens, {1, 3, 16, 131});
  placement.unused_rows = unused(Feature::seqused_q, {1, 2, 7, 64});
  // A large batch, or many heads, leaves room for only a few.
  const bool is_crowded = std::ssize(call.requests) * call.heads.q > 1024;
  if (is_crowded) {
    placement.spare_tokens = std::min(placement.spare_tokens, 1);
    placement.unused_rows = std::min(placement.unused_rows, 1);
  }
  draw_cache_layout(for_strides, contract, call);
  placement.fused_kv = strided && !placement.cache && !call.v_in_k && contract.has(Feature::fused_kv) &&
                       for_strides.uses(Feature::fused_kv, 4);
  const bool is_view = strided && for_strides.one_in(2);
  const View view = is_view ? for_strides.pick({View::transposed, View::transposed, View::slice_of_projection,
                                                View::slice_of_longer_buffer})
                            : View{};
  for (const Tensor tensor : tensors_of(call)) {
    const bool fused = placement.fused_kv && is_cache(tensor);
    if (!strided || (fused && tensor == Tensor::v) || (tensor == Tensor::lse && !contract.strided_lse))
      continue;
    if ((is_cache(tensor) && placement.cache) || (tensor == Tensor::v && call.v_in_k)) continue;
    const bool is_own_view = is_view && !fused && (tensor == Tensor::q || is_cache(tensor));
    if (!fused && !is_own_view && for_strides.between(0, 2) == 0) continue;
    layout_of(placement, tensor) = is_own_view ? layout_of_view(contract, call, tensor, view)
                                               : draw_layout(for_strides, contract, call, tensor);
    align_rows(contract, call, tensor);
  }
  draw_cache_rows(for_strides, contract, call);
  repair_stages(call);
  placement.guard = choices.one_in(4) ? Guard::before : Guard::after;
  placement.unused =
      contract.any_unused_memory
          ? choices.pick({Filler::loud, Filler::nan, Filler::nan, Filler::infinity, Filler::huge})
          : Filler::loud;
  const bool spare =
      placement.form != Form::thd && !placement.paging && !contract.lengths.has(LengthRule::same_kv);
  placement.spare_keys = spare ? choices.pick({0, 1, 7, 64}) : 0;
  if (is_crowded) placement.spare_keys = std::min(placement.spare_keys, 1);
  // A kernel that takes only whole tiles of keys means that of the tensor's shape too.
  placement.spare_keys = static_cast<int>(round_up(placement.spare_keys, contract.kv_len_multiple));
  if (!placement.paging) return;
  // Page ids that were drawn for another layout can put this layout past the limit on a buffer's span.
  for (const Tensor tensor : {Tensor::k, Tensor::v}) {
    if (geometry_of(call, extents_of(call), tensor).span > limits::kSpan) compact_pages(call, 0);
  }
  Paging& paging = *placement.paging;
  paging.spare_columns = choices.pick({0, 0, 1, 3});
  paging.table_pad = strided && contract.strided_table ? choices.pick({0, 0, 1, 5}) : 0;
  paging.padding = contract.any_table_padding
                       ? choices.pick({TablePadding::spare_page, TablePadding::minus_one, TablePadding::huge})
                       : TablePadding::spare_page;
  paging.expired =
      contract.has(Feature::expired_pages) && (call.options.window_left >= 0 || call.options.chunk > 0)
          ? choices.pick({Expired::kept, Expired::padding, Expired::reused})
          : Expired::kept;
  if (choices.forced.has(Feature::expired_pages) && paging.expired == Expired::kept)
    paging.expired = Expired::padding;
}

void align_mask(const Contract& contract, Call& call) {
  if (call.placement.mask != Layout{}) align_rows(contract, call, Tensor::mask);
}

void stretch_axis(const Contract& contract, Tensor tensor, Axis axis, std::int64_t stride, Call& call) {
  Layout& layout = layout_of(call.placement, tensor) = {.order = axes_of(call.placement, tensor)};
  const auto own = std::ranges::find(layout.order, axis);
  if (own != layout.order.end()) std::rotate(layout.order.begin(), own, own + 1);
  if (layout.order == axes_of(call.placement, tensor)) layout.order.clear();
  align_rows(contract, call, tensor);
  layout.pad[axis] += round_up(stride, alignment_unit(contract, call, tensor));
}

void draw_far_offsets(Choices& choices, const Contract& contract, Call& call) {
  if (!contract.has(Feature::far_offsets)) return;
  const std::int64_t mark = std::int64_t{1} << choices.pick({31, 32});
  Call moved = call;
  if (call.placement.paging && contract.has(Feature::permuted_pages) && !choices.one_in(4)) {
    move_pages_far(choices, mark, moved);
  } else if (contract.has(Feature::strides)) {
    stretch_outer_axis(contract, mark, choices.pick({Tensor::q, Tensor::k, Tensor::v, Tensor::out}), moved);
  }
  if (const Case c{{moved}}; is_valid(c) && !violation(contract, c)) call = std::move(moved);
}

}  // namespace attnfuzz::attention
