#include "problem/tensor/layout.hpp"

#include <algorithm>

#include "support/saturating.hpp"

namespace attnfuzz {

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
