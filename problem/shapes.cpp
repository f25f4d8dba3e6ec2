#include "problem/shapes.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "problem/saturating.hpp"

namespace attnfuzz {
namespace {

bool is_cache(Tensor tensor) { return tensor == Tensor::k || tensor == Tensor::v; }

Geometry cache_geometry(const Call& call, const Extents& extents, Tensor tensor) {
  const Placement& placement = call.placement;
  const int columns = tensor == Tensor::k ? call.heads.qk_size : call.heads.v_size;
  PerAxis sizes;
  sizes[Axis::kv] = 2;
  sizes[Axis::page] = placement.paging ? placement.paging->pool_pages : 1;
  sizes[Axis::token] = placement.paging ? placement.paging->page_size : extents.kv_rows;
  sizes[Axis::head] = call.broadcast_kv ? 1 : call.heads.kv;
  sizes[Axis::column] = placement.fused_kv ? std::max(call.heads.qk_size, call.heads.v_size) : columns;

  Geometry geometry = lay_out(layout_of(placement, tensor), axes_of(placement, tensor), sizes);
  geometry.sizes[Axis::head] = call.heads.kv;
  geometry.sizes[Axis::column] = columns;
  if (call.broadcast_kv) geometry.strides[Axis::head] = 0;
  if (placement.fused_kv) {
    if (tensor == Tensor::v && sizes[Axis::token] > 0) geometry.offset += geometry.strides[Axis::kv];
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
  if (tensor == Tensor::lse) return {Axis::head, Axis::token};
  std::vector<Axis> axes;
  if (is_cache(tensor) && placement.fused_kv) axes.push_back(Axis::kv);
  if (is_cache(tensor) && placement.paging) axes.push_back(Axis::page);
  for (const Axis axis : {Axis::token, Axis::head, Axis::column}) axes.push_back(axis);
  return axes;
}

const Layout& layout_of(const Placement& placement, Tensor tensor) {
  switch (tensor) {
    case Tensor::q: return placement.q;
    case Tensor::k: return placement.k;
    case Tensor::v: return placement.fused_kv ? placement.k : placement.v;
    case Tensor::out: return placement.out;
    case Tensor::lse: break;
  }
  return placement.lse;
}

Layout& layout_of(Placement& placement, Tensor tensor) {
  return const_cast<Layout&>(layout_of(std::as_const(placement), tensor));
}

Dtype dtype_of(const Call& call, Tensor tensor) { return tensor == Tensor::lse ? Dtype::fp32 : call.dtype; }

std::vector<Tensor> tensors_of(const Call& call) {
  std::vector<Tensor> tensors{Tensor::q, Tensor::k, Tensor::v, Tensor::out};
  if (call.placement.with_lse) tensors.push_back(Tensor::lse);
  return tensors;
}

Geometry geometry_of(const Call& call, const Extents& extents, Tensor tensor) {
  if (is_cache(tensor)) return cache_geometry(call, extents, tensor);
  PerAxis sizes;
  sizes[Axis::page] = 1;
  sizes[Axis::token] = extents.q_rows;
  sizes[Axis::head] = call.heads.q;
  sizes[Axis::column] = tensor == Tensor::q     ? call.heads.qk_size
                        : tensor == Tensor::out ? call.heads.v_size
                                                : 1;
  return lay_out(layout_of(call.placement, tensor), axes_of(call.placement, tensor), sizes);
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

std::int64_t work_of(const Call& call) {
  constexpr std::int64_t kTile = 16;
  std::int64_t pairs = 0;
  for (const Request& request : call.requests) {
    pairs = saturating_sum(pairs, (request.q_len + kTile) * (request.kv_len + kTile));
  }
  return saturating_product({pairs, call.heads.q, call.heads.qk_size + call.heads.v_size});
}

std::int64_t work_of(const Case& c) {
  std::int64_t work = 0;
  for (const Call& call : c.calls) work = saturating_sum(work, work_of(call));
  return work;
}

}  // namespace attnfuzz
