#include "problem/attention/validate_memory.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <unordered_map>

#include "problem/attention/validate.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// Requests may share a page only where they have the same keys at the same positions.
void check_pages(const Call& call, const std::string& path) {
  struct Owner {
    const Request* request;
    std::size_t index;
  };
  const Paging& paging = *call.placement.paging;
  check_range(path, ".pool_pages", paging.pool_pages, 1, INT_MAX);
  const bool in_order = pages_in_order(call.requests).has_value();
  std::unordered_map<std::int32_t, Owner> owners;
  for (std::size_t r = 0; r < call.requests.size(); ++r) {
    const Request& request = call.requests[r];
    if (std::ssize(request.pages) != pages_needed(request, paging.page_size)) {
      refuse(
          fmt::format("{}.table[{}]", path, r),
          fmt::format("lists {} pages, but {} keys take {}; leave padding out, and set spare_columns for it",
                      request.pages.size(), request.kv_len, pages_needed(request, paging.page_size)));
    }
    for (std::size_t i = 0; i < request.pages.size(); ++i) {
      const std::int32_t page = request.pages[i];
      const auto field = [&] { return fmt::format("{}.table[{}][{}]", path, r, i); };
      if (page < 0 || page >= paging.pool_pages) {
        refuse(field(), fmt::format("page id {} is outside the pool of {} pages", page, paging.pool_pages));
      }
      if (in_order) continue;
      const auto [entry, fresh] = owners.try_emplace(page, Owner{&request, i});
      if (fresh) continue;
      const Request& other = *entry->second.request;
      const std::int64_t first = static_cast<std::int64_t>(i) * paging.page_size;
      const std::int64_t last =
          std::min<std::int64_t>({first + paging.page_size, request.kv_len, other.kv_len}) - 1;
      const auto agree_at = [&](std::int64_t position) {
        position = std::min(std::max(position, first), last);
        return request.sequence_at(position) == other.sequence_at(position);
      };
      const auto prefix_end = [](const Request& of) { return of.prefix ? of.prefix->len : 0; };
      const auto on_path = [&](const Request& of) { return last >= of.kv_len - std::ssize(of.path); };
      if (entry->second.index != i || on_path(request) || on_path(other) || !agree_at(first) ||
          !agree_at(prefix_end(request)) || !agree_at(prefix_end(other))) {
        refuse(field(),
               fmt::format(
                   "page {} already holds other keys; requests can share only the pages of a common prefix",
                   page));
      }
      if (request.kv_len > other.kv_len) entry->second.request = &request;
    }
  }
}

/// The slots for the new keys start out as filler, so no other request may use their pages.
void check_append(const Call& call, const std::string& path) {
  if (call.broadcast_kv) refuse(path, "cannot be combined with broadcast_kv");
  std::unordered_map<std::int32_t, int> users;
  for (const Request& request : call.requests) {
    if (request.q_len > request.kv_len) refuse(path, "needs every q_len to be at most its kv_len");
    for (const std::int32_t page : request.pages) ++users[page];
  }
  for (const Request& request : call.requests) {
    if (!call.placement.paging || request.q_len == 0) continue;
    const int first = (request.kv_len - request.q_len) / call.placement.paging->page_size;
    for (const std::int32_t page : std::span(request.pages).subspan(first)) {
      if (users[page] > 1) refuse(path, fmt::format("would write to page {}, which is shared", page));
    }
  }
}

/// An upper estimate of the memory that the buffer takes.
std::int64_t resident_bytes(const Call& call, const Extents& extents, Tensor tensor,
                            const Geometry& geometry) {
  const int element = element_bytes(call, tensor);
  const std::int64_t rows = call.placement.form == Form::thd ? packed_rows(call.placement, extents)
                                                             : extents.batch * extents.max_q_len;
  const std::int64_t tokens = is_cache(tensor) ? extents.kv_rows + 2 : rows;
  const std::int64_t columns = geometry.sizes[Axis::column];
  const std::int64_t reach = geometry.group > 0
                                 ? geometry.column_offset(columns)
                                 : saturating_product({columns, geometry.strides[Axis::column]});
  const std::int64_t row = std::min(saturating_product({reach, element}), columns * kChunkBytes);
  return std::min(geometry.span * element,
                  saturating_product({tokens, geometry.sizes[Axis::head], row + 2 * kChunkBytes}));
}

}  // namespace

void validate_pages(const Call& call, const std::string& path) {
  const auto has_pages = [](const Request& request) { return !request.pages.empty(); };
  if (call.placement.paging) {
    check_pages(call, path + ".placement.paging");
  } else if (std::any_of(call.requests.begin(), call.requests.end(), has_pages)) {
    refuse(path + ".placement.paging", "is missing, but a request has pages");
  }
  if (call.append) check_append(call, path + ".compute.append");
}

void validate_buffers(const Call& call, const Extents& extents, const std::string& path) {
  const Placement& placement = call.placement;
  if (placement.fused_kv && placement.v != Layout{}) refuse(path + ".v", "a fused V has the layout kv");
  if (!placement.with_lse && placement.lse != Layout{})
    refuse(path + ".lse", "is a layout for an output that with_lse does not ask for");
  if ((!call.mask && placement.mask != Layout{}) ||
      (!call.append && (placement.k_new != Layout{} || placement.v_new != Layout{})))
    refuse(path, "has a layout for a mask, k_new or v_new that the call lacks");
  if (placement.spare_keys > 0 && (placement.paging || placement.form == Form::thd))
    refuse(path + ".spare_keys", "needs a dense form without paging");
  if ((placement.spare_tokens > 0 || placement.unused_rows > 0) && placement.form != Form::thd)
    refuse(path + (placement.spare_tokens > 0 ? ".spare_tokens" : ".unused_rows"), "needs the form thd");
  for (const Tensor tensor : tensors_of(call)) {
    const bool cache = is_cache(tensor);
    const std::string field =
        fmt::format("{}.{}", path, cache && placement.fused_kv ? "kv" : name_of(tensor));
    validate(layout_of(placement, tensor), axes_of(placement, tensor), limits::kSpan, field);
    const Geometry geometry = geometry_of(call, extents, tensor);
    const char* with = cache && placement.paging ? "with paging.pool_pages, " : "";
    if (geometry.span > limits::kSpan) {
      refuse(field,
             fmt::format("{}the buffer spans more than the limit of {} elements", with, limits::kSpan));
    }
    if (resident_bytes(call, extents, tensor, geometry) > limits::kBufferBytes) {
      refuse(field,
             fmt::format("{}the buffer takes more than the limit of {} bytes", with, limits::kBufferBytes));
    }
  }
  if (placement.paging &&
      saturating_product({extents.batch, extents.table_width + placement.paging->table_pad}) >
          limits::kTableEntries) {
    refuse(path + ".paging",
           fmt::format("the padded table is past the limit of {} entries", limits::kTableEntries));
  }
}

}  // namespace attnfuzz::attention
