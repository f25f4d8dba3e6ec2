#include "harness/attention/stages/scaled_cache.hpp"

namespace attnfuzz::attention {
namespace {

ScaledMemory::RowAxes row_strides(const Geometry& geometry) {
  const PerAxis& strides = geometry.strides;
  // A tensor has at most one of the first two axes, and the other's stride is 0.
  return {strides[Axis::batch] + strides[Axis::page], strides[Axis::token], strides[Axis::head]};
}

}  // namespace

ScaledCache::ScaledCache(const Call& call, const Extents& extents, Tensor tensor)
    : tensor_(tensor),
      data_(geometry_of(call, extents, tensor)),
      memory_{scaled_rows(call, tensor), tensor == Tensor::v, data_.sizes[Axis::token],
              data_.sizes[Axis::head], row_strides(data_)} {
  // The scales have their tensor's order of axes, and some padding wherever it has any.
  constexpr int kPad = 16;
  const Placement& placement = call.placement;
  const Layout& of_data = layout_of(placement, tensor);
  Layout layout{.order = placement.cache ? order_of(*placement.cache, false) : of_data.order};
  std::erase(layout.order, Axis::kv);
  for (const Axis axis : data_.axes) layout.pad[axis] = of_data.pad[axis] > 0 ? kPad : 0;
  PerAxis sizes = data_.sizes;
  sizes[Axis::column] = rows().blocks();
  scales_ = lay_out(layout, data_.axes, sizes);
  memory_.scale_strides = row_strides(scales_);
}

void ScaledCache::for_each_run(const Row& row, const std::function<void(const Run&)>& visit) const {
  memory_.for_each_run({row.outer, row.slot, row.head}, [&](Run run) {
    if (!run.is_in_scale_tensor) run.offset += data_.offset;
    visit(run);
  });
}

void ScaledCache::add_used_extents(const Call& call, bool of_scale_tensor, std::vector<Extent>& used) const {
  for_each_row(call, tensor_, data_, [&](const Row& row) {
    for_each_run(row, [&](const Run& run) {
      if (run.is_in_scale_tensor == of_scale_tensor) add_extent({run.offset, run.offset + run.bytes}, used);
    });
  });
}

}  // namespace attnfuzz::attention
