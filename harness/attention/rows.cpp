#include "harness/attention/rows.hpp"

#include <algorithm>

#include "problem/attention/stages.hpp"

namespace attnfuzz {
namespace {

/// `outer` is the entry on the batch or page axis, and `slot` that on the token axis.
void visit_heads(const Geometry& geometry, Row row, std::int64_t outer, std::int64_t slot,
                 const RowVisitor& visit) {
  const PerAxis& strides = geometry.strides;
  // A tensor has at most one of the two axes, and the other's stride is 0.
  const std::int64_t start =
      geometry.offset + outer * (strides[Axis::batch] + strides[Axis::page]) + slot * strides[Axis::token];
  row.outer = outer;
  row.slot = slot;
  for (row.head = 0; row.head < geometry.sizes[Axis::head]; ++row.head) {
    row.offset = start + row.head * strides[Axis::head];
    visit(row);
  }
}

void visit_cache(const Call& call, const Geometry& geometry, const RowVisitor& visit) {
  const auto& paging = call.placement.paging;
  Row row;
  for (const Request& request : call.requests) {
    for (row.index = 0; row.index < request.kv_len; ++row.index, ++row.token) {
      row.role =
          call.append && row.index >= request.kv_len - request.q_len ? RowRole::to_append : RowRole::used;
      if (paging) {
        visit_heads(geometry, row, request.pages[row.index / paging->page_size],
                    row.index % paging->page_size, visit);
      } else {
        const Placement& placement = call.placement;
        visit_heads(geometry, row, cache_row_of(placement, std::ssize(call.requests), row.request),
                    placement.form == Form::thd ? row.token : left_pad_of(placement, row.request) + row.index,
                    visit);
      }
    }
    ++row.request;
  }
}

void visit_mask(const Call& call, const Geometry& geometry, const RowVisitor& visit) {
  const int rows = extents_of(call).max_q_len;
  Row row;
  for (; row.request < geometry.sizes[Axis::batch]; ++row.request) {
    for (row.index = 0; row.index < geometry.sizes[Axis::token]; ++row.index) {
      row.role = row.index < rows ? RowRole::used : RowRole::padding;
      visit_heads(geometry, row, row.request, row.index, visit);
    }
  }
}

/// Visits a tensor that has a row for each query.
void visit_queries(const Call& call, Tensor tensor, const Geometry& geometry, const RowVisitor& visit) {
  const bool dense = call.placement.form != Form::thd;
  const bool of_keys = tensor == Tensor::k_new || tensor == Tensor::v_new;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t start = 0;
  Row row;
  for (const Request& request : call.requests) {
    keys += request.kv_len;
    const std::int64_t rows =
        dense ? geometry.sizes[Axis::token] : request.q_len + call.placement.unused_rows;
    for (row.index = 0; row.index < rows; ++row.index) {
      row.role = row.index < request.q_len ? RowRole::used : RowRole::padding;
      row.token = (of_keys ? keys - request.q_len : queries) + row.index;
      visit_heads(geometry, row, row.request, dense ? row.index : start + row.index, visit);
    }
    queries += request.q_len;
    start += rows;
    ++row.request;
  }
  for (; !dense && start < geometry.sizes[Axis::token]; ++start)
    visit_heads(geometry, {RowRole::padding}, 0, start, visit);
}

}  // namespace

void for_each_row(const Call& call, Tensor tensor, const Geometry& geometry, const RowVisitor& visit) {
  if (is_cache(tensor)) return visit_cache(call, geometry, visit);
  if (tensor == Tensor::mask) return visit_mask(call, geometry, visit);
  visit_queries(call, tensor, geometry, visit);
}

void add_extent(Extent extent, std::vector<Extent>& used) {
  if (used.empty() || extent.begin < used.back().begin || extent.begin > used.back().end + kChunkBytes)
    used.push_back(extent);
  used.back().end = std::max(used.back().end, extent.end);
}

void add_used_extents(const Call& call, Tensor tensor, const Geometry& geometry, std::vector<Extent>& used) {
  const int element = element_bytes(call, tensor);
  const std::int64_t columns = geometry.sizes[Axis::column];
  const std::int64_t step = geometry.strides[Axis::column] * element;
  const std::int64_t run = geometry.group > 0 ? geometry.group : step < kChunkBytes ? columns : 1;
  for_each_row(call, tensor, geometry, [&](const Row& row) {
    for (std::int64_t column = 0; column < columns; column += run) {
      const std::int64_t begin = (row.offset + geometry.column_offset(column)) * element;
      add_extent({begin, begin + (run - 1) * step + element}, used);
    }
  });
}

}  // namespace attnfuzz
