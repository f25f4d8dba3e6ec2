#include "harness/attention/stages/scaled_cache.hpp"

namespace attnfuzz::attention {

ScaledCache::ScaledCache(const Call& call, const Extents& extents, Tensor tensor)
    : tensor_(tensor), rows_(scaled_rows(call, tensor)), data_(geometry_of(call, extents, tensor)) {
  // The scales have their tensor's order of axes, and some padding wherever it has any.
  constexpr int kPad = 16;
  const Placement& placement = call.placement;
  const Layout& of_data = layout_of(placement, tensor);
  Layout layout{.order = placement.cache ? order_of(*placement.cache, false) : of_data.order};
  std::erase(layout.order, Axis::kv);
  for (const Axis axis : data_.axes) layout.pad[axis] = of_data.pad[axis] > 0 ? kPad : 0;
  PerAxis sizes = data_.sizes;
  sizes[Axis::column] = rows_.blocks();
  scales_ = lay_out(layout, data_.axes, sizes);
}

void ScaledCache::for_each_run(const Row& row, const std::function<void(const Run&)>& visit) const {
  const ScaledFormat& format = rows_.format();
  const int scale_bytes = bytes_of(format.scale);
  for (const ScaledRows::Piece& piece : rows_.pieces()) {
    std::int64_t offset = row.offset + piece.stored;
    if (format.place == ScalePlace::page_end) {
      const std::int64_t heads = data_.sizes[Axis::head];
      const std::int64_t index = row.slot * heads + row.head;
      offset = data_.offset + row.outer * data_.strides[Axis::page] +
               (piece.is_outside
                    ? data_.sizes[Axis::token] * heads * rows_.data_bytes() +
                          index * rows_.padded_scale_bytes() + std::int64_t{piece.stored} * scale_bytes
                    : index * rows_.data_bytes() + piece.stored);
    } else if (piece.is_outside) {
      std::int64_t index = row.slot * rows_.blocks() + piece.stored;
      if (format.place == ScalePlace::interleaved && tensor_ == Tensor::v)
        index = 4 * (row.slot / 4 * rows_.blocks() + piece.stored) + row.slot % 4;
      const PerAxis& strides = scales_.strides;
      offset = scale_bytes *
               (row.outer * (strides[Axis::batch] + strides[Axis::page]) + row.head * strides[Axis::head] +
                index / rows_.blocks() * strides[Axis::token] + index % rows_.blocks());
    }
    visit({piece.plain, piece.bytes, piece.is_outside && format.has_scale_tensor(), offset});
  }
}

void ScaledCache::add_used_extents(const Call& call, bool of_scale_tensor, std::vector<Extent>& used) const {
  for_each_row(call, tensor_, data_, [&](const Row& row) {
    for_each_run(row, [&](const Run& run) {
      if (run.is_in_scale_tensor == of_scale_tensor) add_extent({run.offset, run.offset + run.bytes}, used);
    });
  });
}

}  // namespace attnfuzz::attention
