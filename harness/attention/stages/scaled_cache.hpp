// Where the codes and the scales of a scaled cache lie in memory.
#pragma once

#include "harness/attention/rows.hpp"
#include "problem/attention/scaled_cache.hpp"
#include "problem/attention/stages.hpp"

namespace attnfuzz::attention {

class ScaledCache {
 public:
  /// `tensor` is K or V.
  ScaledCache(const Call& call, const Extents& extents, Tensor tensor);

  const ScaledRows& rows() const { return memory_.rows; }
  /// The geometry of the scales' own tensor, if the format has one.
  const Geometry& scale_geometry() const { return scales_; }

  /// Its offset counts from the start of its buffer.
  using Run = ScaledRun;
  /// Visits the runs of one of the rows that for_each_row() gives for the tensor.
  void for_each_run(const Row& row, const std::function<void(const Run&)>& visit) const;
  /// Appends the byte ranges that the call's rows occupy in the scales' tensor, or in that of the codes.
  void add_used_extents(const Call& call, bool of_scale_tensor, std::vector<Extent>& used) const;

 private:
  Tensor tensor_;
  Geometry data_;
  Geometry scales_;
  ScaledMemory memory_;
};

}  // namespace attnfuzz::attention
