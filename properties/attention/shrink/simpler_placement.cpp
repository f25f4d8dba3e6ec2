#include "properties/attention/shrink/simpler_placement.hpp"

#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {

void simpler_pages(const Call& call, const Contract& contract, Edits& edits) {
  const auto& paging = call.placement.paging;
  if (!paging) return;
  const auto add = [&](auto edit) {
    edits.emplace_back([edit](Call& c) {
      if (c.placement.paging) edit(c, *c.placement.paging);
    });
  };
  for (const int first : {0, 1}) {
    add([=](Call& c, Paging& p) {
      const Call before = c;
      compact_pages(c, first);
      if (p.pool_pages >= before.placement.paging->pool_pages) c = before;
    });
  }
  const int usual = contract.page_sizes.nearest(16);
  for (const int wanted : {16, 1, 2, 4, 8, 32, 64}) {
    const int size = contract.page_sizes.nearest(wanted);
    if (size == paging->page_size || (size > paging->page_size && size != usual)) continue;
    if (size > paging->page_size && extents_of(call).max_kv_len > paging->page_size) continue;
    // Smaller pages let the lengths shrink further, but only while a request has more than one.
    if (size < paging->page_size && size != usual && extents_of(call).max_kv_len <= paging->page_size)
      continue;
    for (const bool reversed : {false, true}) {
      add([=](Call& c, Paging& p) {
        p.page_size = size;
        assign_pages_in_order(c);
        for (Request& request : c.requests) {
          for (std::int32_t& page : request.pages) page = reversed ? p.pool_pages - 1 - page : page;
        }
      });
    }
  }
  add([](Call&, Paging& p) { p.spare_columns = 0; });
  add([](Call&, Paging& p) { p.table_pad = 0; });
  add([](Call&, Paging& p) { p.padding = TablePadding::spare_page; });
  add([](Call&, Paging& p) { p.expired = Expired::kept; });
}

void simpler_layouts(const Call& call, const Contract& contract, Edits& edits) {
  const int unit = std::max(1, contract.alignment / element_bytes(call, Tensor::k));
  for (const Tensor tensor : tensors_of(call)) {
    const Layout& layout = layout_of(call.placement, tensor);
    if (layout == Layout{}) continue;
    const auto add = [&](auto edit) {
      edits.emplace_back([=](Call& c) { edit(layout_of(c.placement, tensor)); });
    };
    add([](Layout& l) { l = {}; });
    add([](Layout& l) { l.order.clear(); });
    add([](Layout& l) { l.offset = 0; });
    for (const Axis axis : every<Axis>()) {
      for (const std::int64_t pad : {0, unit})
        add([=](Layout& l) { l.pad[axis] = std::min(l.pad[axis], pad); });
    }
  }
  edits.emplace_back([](Call& c) { c.placement.spare_keys = 0; });
  for (const auto count : {&Placement::spare_tokens, &Placement::unused_rows})
    edits.emplace_back([count](Call& c) { c.placement.*count = std::min(c.placement.*count, 1); });
  edits.emplace_back([](Call& c) { c.placement.unused = Filler::loud; });
  edits.emplace_back([](Call& c) { c.placement.guard = Guard::after; });
}

CallEdit keeping_pages_far(const CallEdit& edit) {
  return [edit](Call& c) {
    const Call before = c;
    edit(c);
    if (!before.placement.paging || !c.placement.paging) return;
    repair(c);
    std::int64_t factor = 1;
    for (const Tensor tensor : {Tensor::k, Tensor::v})
      factor = std::max(factor, ceil_div(page_pitch(before, tensor), page_pitch(c, tensor)));
    int& pool = c.placement.paging->pool_pages;
    if (factor > INT32_MAX / pool) return;
    pool *= static_cast<int>(factor);
    for (Request& request : c.requests) {
      for (std::int32_t& page : request.pages) page *= static_cast<int>(factor);
    }
  };
}

}  // namespace attnfuzz::attention
