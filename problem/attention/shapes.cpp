#include "problem/attention/shapes.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "problem/attention/stages.hpp"
#include "support/saturating.hpp"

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
  if (call.v_in_k && tensor == Tensor::v) {
    Geometry geometry = cache_geometry(call, extents, Tensor::k);
    if (!call.scaled) geometry.sizes[Axis::column] = call.heads.v_size;
    return geometry;
  }
  const Placement& placement = call.placement;
  const auto& named = placement.cache;
  const bool fused = named ? is_fused(*named) : placement.fused_kv;
  const auto columns_of = [&](Tensor one) {
    if (call.scaled) return scaled_rows(call, one).stored_bytes();
    return one == Tensor::k ? call.heads.qk_size : call.heads.v_size;
  };
  const int columns = columns_of(tensor);
  PerAxis sizes;
  sizes[Axis::kv] = call.v_in_k ? 1 : 2;
  sizes[Axis::page] = placement.paging ? placement.paging->pool_pages : 1;
  sizes[Axis::batch] = extents.batch + placement.spare_requests;
  sizes[Axis::token] = placement.form == Form::thd
                           ? extents.kv_rows + placement.spare_tokens
                           : placement.left_pad + extents.max_kv_len + placement.spare_keys;
  if (placement.paging) sizes[Axis::token] = placement.paging->page_size;
  sizes[Axis::head] = call.broadcast_kv ? 1 : call.heads.kv;
  sizes[Axis::column] = fused ? std::max(columns_of(Tensor::k), columns_of(Tensor::v)) : columns;

  const std::vector<Axis> axes = axes_of(placement, tensor);
  Geometry geometry = named ? lay_out({order_of(*named, tensor == Tensor::v)}, axes, sizes)
                            : lay_out(layout_of(placement, tensor), axes, sizes);
  if (named == CacheLayout::vllm_v0 && tensor == Tensor::k) {
    geometry.group = geometry.strides[Axis::token] = std::gcd(columns, 16 / element_bytes(call, tensor));
    geometry.group_stride = geometry.group * sizes[Axis::token];
  }
  geometry.sizes[Axis::head] = call.heads.kv;
  geometry.sizes[Axis::column] = columns;
  if (call.broadcast_kv) geometry.strides[Axis::head] = 0;
  if (fused) {
    if (tensor == Tensor::v && geometry.span > geometry.offset) geometry.offset += geometry.strides[Axis::kv];
    std::erase(geometry.axes, Axis::kv);
  }
  return geometry;
}

}  // namespace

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
  if (tensor == Tensor::lse || (call.scaled && is_cache(tensor))) return Dtype::fp32;
  const bool of_keys = is_cache(tensor) || tensor == Tensor::k_new || tensor == Tensor::v_new;
  return call.fp8 && (of_keys || (tensor == Tensor::q && call.fp8->with_q)) ? call.fp8->dtype : call.dtype;
}

bool shares_buffer(const Call& call) {
  const Placement& placement = call.placement;
  return call.v_in_k || placement.fused_kv || (placement.cache && is_fused(*placement.cache));
}

int element_bytes(const Call& call, Tensor tensor) {
  return is_boolean(call, tensor) || (call.scaled && is_cache(tensor)) ? 1 : bytes_of(dtype_of(call, tensor));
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
  sizes[Axis::token] =
      call.placement.form == Form::thd ? packed_rows(call.placement, extents) : extents.max_q_len;
  sizes[Axis::head] = tensor == Tensor::k_new || tensor == Tensor::v_new ? call.heads.kv : call.heads.q;
  sizes[Axis::column] =
      tensor == Tensor::q || tensor == Tensor::k_new ? call.heads.qk_size : call.heads.v_size;
  if (tensor == Tensor::lse) sizes[Axis::column] = 1;
  return lay_out(layout_of(call.placement, tensor), axes_of(call.placement, tensor), sizes);
}

KeysSeen keys_seen(const Options& options, const Request& request, int row) {
  const std::int64_t position =
      options.alignment == Alignment::top_left ? row : std::int64_t{request.kv_len} - request.q_len + row;
  const int right = options.causal ? 0 : options.window_right;
  KeysSeen keys{0, request.kv_len};
  if (options.window_left >= 0) keys.first = std::max(keys.first, position - options.window_left);
  if (right >= 0) keys.end = std::min(keys.end, position + right + 1);
  if (options.chunk == 0) return keys;
  if (position < 0) return {0, 0};
  const std::int64_t start = position - position % options.chunk;
  return {std::max(keys.first, start), std::min(keys.end, start + options.chunk)};
}

MaskRow mask_row(const Call& call, const Extents& extents, const Request& request, int head, int row) {
  const bool shared = call.mask->broadcast.has(Axis::batch);
  const int q_len = shared ? extents.max_q_len : request.q_len;
  const int kv_len = shared ? extents.max_kv_len : request.kv_len;
  const int first = call.options.alignment == Alignment::top_left ? 0 : kv_len - q_len;
  return {*call.mask, request.sequence, head, row, first + row, kv_len};
}

std::int64_t page_pitch(const Call& call, Tensor tensor) {
  Call shape{.heads = call.heads,
             .broadcast_kv = call.broadcast_kv,
             .placement = call.placement,
             .v_in_k = call.v_in_k,
             .scaled = call.scaled};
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

std::vector<std::int32_t> sorted_pages(const Call& call) {
  std::vector<std::int32_t> pages;
  for (const Request& request : call.requests) std::ranges::copy(request.pages, std::back_inserter(pages));
  std::ranges::sort(pages);
  return pages;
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
  if (paging.expired == Expired::kept || call.options.alignment == Alignment::top_left) return 0;
  const Request with_a_row{.q_len = std::max(request.q_len, 1), .kv_len = request.kv_len};
  return static_cast<int>(keys_seen(call.options, with_a_row, 0).first / paging.page_size);
}

std::int64_t work_of(const Call& call) {
  constexpr std::int64_t kTile = 16;
  std::int64_t pairs = 0;
  for (const Request& request : call.requests) {
    const std::int64_t rows = request.q_len > 0 ? request.q_len + kTile : 1;
    const std::int64_t keys = call.lists ? most_listed_keys(call, request) : request.kv_len;
    pairs = saturating_sum(pairs, saturating_product({rows, keys + kTile}));
    if (call.lists) pairs = saturating_sum(pairs, request.kv_len);
  }
  return saturating_product({pairs, call.heads.q, call.heads.qk_size + call.heads.v_size});
}

}  // namespace attnfuzz
