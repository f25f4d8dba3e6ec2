#include "problem/attention/scaled_cache.hpp"

#include <algorithm>
#include <cmath>

namespace attnfuzz {

void ScaledMemory::for_each_run(const RowAxes& row,
                                const std::function<void(const ScaledRun&)>& visit) const {
  const ScaledFormat& format = rows.format();
  const int scale_bytes = bytes_of(format.scale);
  for (const ScaledRows::Piece& piece : rows.pieces()) {
    std::int64_t offset = row.outer * code_strides.outer;
    if (format.place == ScalePlace::page_end) {
      const std::int64_t index = row.slot * heads + row.head;
      offset += piece.is_outside ? slots * heads * rows.data_bytes() + index * rows.padded_scale_bytes() +
                                       std::int64_t{piece.stored} * scale_bytes
                                 : index * rows.data_bytes() + piece.stored;
    } else if (piece.is_outside) {
      std::int64_t index = row.slot * rows.blocks() + piece.stored;
      if (format.place == ScalePlace::interleaved && is_v)
        index = 4 * (row.slot / 4 * rows.blocks() + piece.stored) + row.slot % 4;
      offset =
          scale_bytes * (row.outer * scale_strides.outer + row.head * scale_strides.head +
                         index / rows.blocks() * scale_strides.slot + index % rows.blocks() * block_stride);
    } else {
      offset += row.slot * code_strides.slot + row.head * code_strides.head + piece.stored;
    }
    visit({piece.plain, piece.bytes, piece.is_outside && format.has_scale_tensor(), offset});
  }
}

void add_to_scaled_v(const ScaledRows& rows, const std::byte* plain, std::span<const float> values,
                     float descale, ScaledV& found) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  found.largest_value = std::max(found.largest_value, largest);
  // Only a scale that a whole row shares can be folded into its weight.
  if (rows.block() < rows.columns() || largest == 0) return;
  found.least_scale =
      std::min(found.least_scale, std::abs(rows.scale_at(plain, 0)) * std::min(descale, 1.0F));
}

}  // namespace attnfuzz
