// Where the codes and the scales of a scaled cache lie in memory, and what the bound must know of its V.
#pragma once

#include <functional>

#include "problem/attention/semantics.hpp"
#include "problem/tensor/scaled_format.hpp"

namespace attnfuzz {

/// A run of a row's bytes.
struct ScaledRun {
  int plain;  ///< Its offset in the row's plain order.
  int bytes;
  bool is_in_scale_tensor;
  std::int64_t offset;  ///< In bytes, from the first element of its tensor.
};

/// The memory of a scaled K or V. Strides count elements, and the bytes of a stored row are contiguous.
struct ScaledMemory {
  /// Indices or strides. `outer` is the page, or the batch entry.
  struct RowAxes {
    std::int64_t outer = 0;
    std::int64_t slot = 0;
    std::int64_t head = 0;
  };

  ScaledRows rows;
  bool is_v = false;
  std::int64_t slots = 0;  ///< Of one page.
  std::int64_t heads = 0;
  RowAxes code_strides;
  RowAxes scale_strides;  ///< Of the scales' own tensor, if the format has one.
  std::int64_t block_stride = 1;

  void for_each_run(const RowAxes& row, const std::function<void(const ScaledRun&)>& visit) const;
};

/// Adds one row of V to `found`. `plain` is the row in the plain order, and `values` are what it stands for.
void add_to_scaled_v(const ScaledRows& rows, const std::byte* plain, std::span<const float> values,
                     float descale, ScaledV& found);

}  // namespace attnfuzz
