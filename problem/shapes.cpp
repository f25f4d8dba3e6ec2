#include "problem/shapes.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "problem/saturating.hpp"

namespace attnfuzz {
namespace {

Geometry mask_geometry(const Call& call, const Extents& extents) {
  const Mask mask = call.mask.value_or(Mask{});
  PerAxis full;
  full[Axis::batch] = extents.batch;
  full[Axis::head] = call.heads.q;
  full[Axis::token] = extents.max_q_len;
  full[Axis::column] = extents.max_kv_len;
  PerAxis stored = full;
  for (const Axis axis : mask.broadcast.members()) stored[axis] = 1;
  Geometry geometry = lay_out(call.placement.mask, axes_of(call.placement, Tensor::mask), stored);
  for (const Axis axis : mask.broadcast.members()) {
    if (mask.broadcasting != Broadcasting::expanded) break;
    geometry.sizes[axis] = full[axis];
    geometry.strides[axis] = 0;
  }
  std::vector<Axis>& axes = geometry.axes;
  while (mask.broadcasting == Broadcasting::squeezed && axes.size() > 2 && mask.broadcast.has(axes.front()))
    axes.erase(axes.begin());
  return geometry;
}

Geometry cache_geometry(const Call& call, const Extents& extents, Tensor tensor) {
  const Placement& placement = call.placement;
  const int columns = tensor == Tensor::k ? call.heads.qk_size : call.heads.v_size;
  PerAxis sizes;
  sizes[Axis::kv] = 2;
  sizes[Axis::page] = placement.paging ? placement.paging->pool_pages : 1;
  sizes[Axis::batch] = extents.batch;
  sizes[Axis::token] =
      placement.form == Form::thd ? extents.kv_rows : extents.max_kv_len + placement.spare_keys;
  if (placement.paging) sizes[Axis::token] = placement.paging->page_size;
  sizes[Axis::head] = call.broadcast_kv ? 1 : call.heads.kv;
  sizes[Axis::column] = placement.fused_kv ? std::max(call.heads.qk_size, call.heads.v_size) : columns;

  Geometry geometry = lay_out(layout_of(placement, tensor), axes_of(placement, tensor), sizes);
  geometry.sizes[Axis::head] = call.heads.kv;
  geometry.sizes[Axis::column] = columns;
  if (call.broadcast_kv) geometry.strides[Axis::head] = 0;
  if (placement.fused_kv) {
    if (tensor == Tensor::v && geometry.span > geometry.offset) geometry.offset += geometry.strides[Axis::kv];
    std::erase(geometry.axes, Axis::kv);
  }
  return geometry;
}

}  // namespace

std::vector<CallGroup> call_groups(const Case& c) {
  const auto replayed = [&](std::size_t i) { return c.calls[i].placement.launch == Launch::graph; };
  std::vector<CallGroup> groups;
  for (std::size_t begin = 0, end = 0; begin < c.calls.size(); begin = end) {
    end = begin + 1;
    while (replayed(begin) && end < c.calls.size() && replayed(end)) ++end;
    groups.emplace_back(&c.calls[begin], end - begin);
  }
  return groups;
}

Extents extents_of(std::span<const Call> calls) {
  Extents extents;
  for (const Call& call : calls) {
    std::int64_t q_rows = 0;
    std::int64_t kv_rows = 0;
    for (const Request& request : call.requests) {
      q_rows += request.q_len;
      kv_rows += request.kv_len;
      extents.max_q_len = std::max(extents.max_q_len, request.q_len);
      extents.max_kv_len = std::max(extents.max_kv_len, request.kv_len);
    }
    extents.batch = std::max(extents.batch, std::ssize(call.requests));
    extents.q_rows = std::max(extents.q_rows, q_rows);
    extents.kv_rows = std::max(extents.kv_rows, kv_rows);
    if (const auto& paging = call.placement.paging) {
      const std::int64_t longest = ceil_div(std::max(extents.max_kv_len, 1), paging->page_size);
      extents.table_width = std::max(extents.table_width, longest + paging->spare_columns);
    }
  }
  return extents;
}

std::vector<Axis> axes_of(const Placement& placement, Tensor tensor) {
  if (tensor == Tensor::mask) return {kMaskAxes.begin(), kMaskAxes.end()};
  const bool paged = is_cache(tensor) && placement.paging;
  std::vector<Axis> axes;
  if (is_cache(tensor) && placement.fused_kv) axes.push_back(Axis::kv);
  if (paged || placement.form != Form::thd) axes.push_back(paged ? Axis::page : Axis::batch);
  const bool heads_first = tensor == Tensor::lse || (placement.form == Form::bhsd && !paged);
  axes.push_back(heads_first ? Axis::head : Axis::token);
  axes.push_back(heads_first ? Axis::token : Axis::head);
  if (tensor != Tensor::lse) axes.push_back(Axis::column);
  return axes;
}

const Layout& layout_of(const Placement& placement, Tensor tensor) {
  switch (tensor) {
    case Tensor::q: return placement.q;
    case Tensor::k: return placement.k;
    case Tensor::v: return placement.fused_kv ? placement.k : placement.v;
    case Tensor::out: return placement.out;
    case Tensor::mask: return placement.mask;
    case Tensor::k_new: return placement.k_new;
    case Tensor::v_new: return placement.v_new;
    case Tensor::lse: break;
  }
  return placement.lse;
}

Layout& layout_of(Placement& placement, Tensor tensor) {
  return const_cast<Layout&>(layout_of(std::as_const(placement), tensor));
}

Dtype dtype_of(const Call& call, Tensor tensor) {
  if (tensor == Tensor::mask && call.mask) return call.mask->dtype(call.dtype);
  return tensor == Tensor::lse ? Dtype::fp32 : call.dtype;
}

int element_bytes(const Call& call, Tensor tensor) {
  const bool boolean = tensor == Tensor::mask && call.mask && call.mask->type == MaskType::boolean;
  return boolean ? 1 : bytes_of(dtype_of(call, tensor));
}

std::vector<Tensor> tensors_of(const Call& call) {
  std::vector<Tensor> tensors{Tensor::q, Tensor::k, Tensor::v, Tensor::out};
  if (call.placement.with_lse) tensors.push_back(Tensor::lse);
  if (call.mask) tensors.push_back(Tensor::mask);
  if (call.append) {
    tensors.push_back(Tensor::k_new);
    tensors.push_back(Tensor::v_new);
  }
  return tensors;
}

Geometry geometry_of(const Call& call, const Extents& extents, Tensor tensor) {
  if (is_cache(tensor)) return cache_geometry(call, extents, tensor);
  if (tensor == Tensor::mask) return mask_geometry(call, extents);
  PerAxis sizes;
  sizes[Axis::page] = 1;
  sizes[Axis::batch] = extents.batch;
  sizes[Axis::token] = call.placement.form == Form::thd ? extents.q_rows : extents.max_q_len;
  sizes[Axis::head] = tensor == Tensor::k_new || tensor == Tensor::v_new ? call.heads.kv : call.heads.q;
  sizes[Axis::column] =
      tensor == Tensor::q || tensor == Tensor::k_new ? call.heads.qk_size : call.heads.v_size;
  if (tensor == Tensor::lse) sizes[Axis::column] = 1;
  return lay_out(layout_of(call.placement, tensor), axes_of(call.placement, tensor), sizes);
}

MaskRow mask_row(const Call& call, const Extents& extents, const Request& request, int head, int row) {
  const bool shared = call.mask->broadcast.has(Axis::batch);
  const int q_len = shared ? extents.max_q_len : request.q_len;
  const int kv_len = shared ? extents.max_kv_len : request.kv_len;
  const int first = call.options.alignment == Alignment::top_left ? 0 : kv_len - q_len;
  return {*call.mask, request.sequence, head, row, first + row, kv_len};
}

std::int64_t page_pitch(const Call& call, Tensor tensor) {
  Call shape{.heads = call.heads, .broadcast_kv = call.broadcast_kv, .placement = call.placement};
  shape.placement.paging->pool_pages = 1;
  const std::int64_t one = geometry_of(shape, {}, tensor).span;
  shape.placement.paging->pool_pages = 2;
  return std::max<std::int64_t>(geometry_of(shape, {}, tensor).span - one, 1);
}

int pages_needed(const Request& request, int page_size) {
  return static_cast<int>(ceil_div(request.kv_len, page_size));
}

void assign_pages_in_order(Call& call) {
  Paging& paging = *call.placement.paging;
  std::int32_t next = 0;
  for (Request& request : call.requests) {
    request.pages.resize(pages_needed(request, paging.page_size));
    std::iota(request.pages.begin(), request.pages.end(), next);
    next += static_cast<std::int32_t>(request.pages.size());
  }
  paging.pool_pages = next + 1;
}

std::optional<std::int64_t> pages_in_order(std::span<const Request> requests) {
  std::int64_t next = 0;
  for (const Request& request : requests) {
    for (const std::int32_t page : request.pages) {
      if (page != next++) return std::nullopt;
    }
  }
  return next;
}

int expired_pages(const Call& call, const Request& request) {
  const Paging& paging = *call.placement.paging;
  const Options& options = call.options;
  if (paging.expired == Expired::kept || options.window_left < 0 || options.alignment == Alignment::top_left)
    return 0;
  const std::int64_t first_seen =
      std::int64_t{request.kv_len} - std::max(request.q_len, 1) - options.window_left;
  return static_cast<int>(std::max<std::int64_t>(first_seen, 0) / paging.page_size);
}

std::int64_t work_of(const Call& call) {
  constexpr std::int64_t kTile = 16;
  std::int64_t pairs = 0;
  for (const Request& request : call.requests) {
    const std::int64_t rows = request.q_len > 0 ? request.q_len + kTile : 1;
    pairs = saturating_sum(pairs, rows * (request.kv_len + kTile));
  }
  return saturating_product({pairs, call.heads.q, call.heads.qk_size + call.heads.v_size});
}

std::int64_t work_of(const Case& c) {
  std::int64_t work = 0;
  for (const Call& call : c.calls) work = saturating_sum(work, work_of(call));
  return work;
}

}  // namespace attnfuzz
