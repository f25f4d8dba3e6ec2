#include "problem/tensor/layout.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "support/error.hpp"
#include "support/members.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {

void members(Members& m, Layout& layout) {
  m("order", layout.order);
  m.nested("pad", [&](Members& pad) {
    for (const Axis axis : every<Axis>()) pad(name_of(axis), layout.pad[axis]);
  });
  m("offset", layout.offset);
}

void validate(const Layout& layout, const std::vector<Axis>& axes, std::int64_t most,
              const std::string& path) {
  EnumSet<Axis> known;
  for (const Axis axis : axes) known.set(axis);
  if (!layout.order.empty() &&
      !std::is_permutation(axes.begin(), axes.end(), layout.order.begin(), layout.order.end())) {
    refuse(path + ".order", "must name each of these once: " + known.text());
  }
  for (const Axis axis : every<Axis>()) {
    if (layout.pad[axis] == 0) continue;
    const std::string field = fmt::format("{}.pad.{}", path, name_of(axis));
    if (!known.has(axis)) refuse(field, "the tensor's axes are " + known.text());
    check_range(field, "", layout.pad[axis], 0, most);
  }
  check_range(path, ".offset", layout.offset, 0, most);
}

Geometry lay_out(const Layout& layout, const std::vector<Axis>& axes, const PerAxis& sizes) {
  Geometry geometry{.axes = axes, .sizes = sizes, .offset = layout.offset};
  const std::vector<Axis>& order = layout.order.empty() ? axes : layout.order;
  std::int64_t inner = 1;
  std::int64_t last = 0;
  bool empty = false;
  for (std::size_t i = order.size(); i-- > 0;) {
    const Axis axis = order[i];
    // An empty axis counts as one entry, as in PyTorch, so that no stride is 0 by accident.
    const std::int64_t size = std::max<std::int64_t>(sizes[axis], 1);
    const std::int64_t stride = saturating_sum(inner, layout.pad[axis]);
    geometry.strides[axis] = stride;
    inner = saturating_product({stride, size});
    last = saturating_sum(last, saturating_product({stride, size - 1}));
    empty = empty || sizes[axis] == 0;
  }
  geometry.span = empty ? layout.offset : saturating_sum(layout.offset + 1, last);
  return geometry;
}

}  // namespace attnfuzz
