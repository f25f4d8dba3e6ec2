// Reads a cache of codes and scales. docs/reference/judge-serving.md gives the rules.
#pragma once

#include "problem/attention/scaled_cache.hpp"
#include "problem/attention/stage_mistakes.hpp"
#include "problem/tensor/view.hpp"
#include "recording/attention/tensors_by_role.hpp"
#include "recording/grid.hpp"

namespace attnfuzz::recording {

/// Returns the format that is stated, or the only one that the types and shapes allow. Returns nothing for a
/// cache without scales, and throws an Error if several formats fit.
std::optional<ScaledFormat> choose_format(const TensorsByRole& tensors, const Settings& settings,
                                          Notes& notes);

/// Returns K's rows in the format. Throws an Error if the head size does not suit it.
ScaledRows scaled_key_rows(const TensorsByRole& tensors, const ScaledFormat& format);

/// Moves the stored K and V to TensorsByRole::scaled. Their roles get arrays that have the shapes of the
/// values, and whose elements mean nothing.
void set_codes_aside(TensorsByRole& tensors, const ScaledFormat& format);

/// A scaled K or V whose axes are known.
class ScaledGrid {
 public:
  ScaledGrid(const ScaledArrays& arrays, const std::string& layout, bool is_v);

  const ScaledRows& rows() const { return memory_.rows; }
  /// Returns one row in the plain order.
  std::vector<std::byte> plain_row(const Place& place, std::int64_t token, std::int64_t head) const;

  /// Changes a plain row, which lies at that place, token and head.
  using RowEdit = std::function<void(const Place&, std::int64_t, std::int64_t, std::span<std::byte>)>;
  /// Returns the edit that a kernel with the mistake makes to these rows, if any. `k` is the call's K.
  RowEdit edit_for(const NamedMistake* mistake, const ScaledGrid& k) const;

  /// Returns an fp32 view for each place, in memory that is added to `kept`. With `in_bf16`, each scale and
  /// each value is rounded to that type. The rows are added to `found`, as rows of V with `descale`.
  std::vector<TensorView> dequantised(const Places& places, bool in_bf16, float descale, ScaledV& found,
                                      std::vector<Bytes>& kept, const RowEdit& edit) const;

 private:
  Grid codes_;
  std::optional<Array> scales_;
  ScaledMemory memory_;
};

}  // namespace attnfuzz::recording
