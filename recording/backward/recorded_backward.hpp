// Reads a recorded backward pass for the oracle. docs/reference/judge.md gives the rules.
#pragma once

#include "oracle/backward/judge.hpp"
#include "recording/attention/recording.hpp"
#include "recording/backward/gradient_arrays.hpp"

namespace attnfuzz::recording {

class RecordedBackward {
 public:
  /// Throws an Error for a gradient that does not suit its tensor, or a call that has no backward pass.
  RecordedBackward(Recording call, const GradientArrays& arrays);
  RecordedBackward(const RecordedBackward&) = delete;
  RecordedBackward& operator=(const RecordedBackward&) = delete;

  const Recording& forward() const { return forward_; }
  oracle::backward::Problem problem() const { return {semantics_, forward_.requests(), upstream_, dmask_}; }
  const oracle::backward::Results& results() const { return results_; }
  /// What was assumed about the gradients.
  const Notes& notes() const { return notes_; }
  /// Whether several requests read the same K and V, whose gradients would then be sums over those requests.
  bool shares_keys() const;
  /// The narrowest type that holds every value of dQ, dK and dV.
  Dtype narrowest_type() const { return narrowest_of(fitting_); }
  /// Whether the bounds from exact() allow for more than the oracle's own, which take dsinks to be fp32.
  bool is_widened(Output output) const { return rounded_to_.contains(output); }

  /// Makes exact() compute the gradient of the bias or of the additive mask, although the file has none.
  void ask_for_dmask();
  /// Computes the exact gradients, with bounds for the types in which they were stored.
  oracle::backward::Gradients exact(const oracle::Method& method) const;

  /// Libraries differ on a row whose keys are all masked. If such a row has a nonzero dO, this takes the
  /// bound off every element that the row contributes to. It returns the number of such rows.
  std::int64_t exempt_masked_rows(oracle::backward::Gradients& gradients) const;

 private:
  void read_upstream(const GradientArrays& arrays);
  void read_operand_gradient(Output output, const Array& array);
  void read_dsinks(const Array& array);
  void read_dmask(const Array& array, Role primal);
  /// Sets the axes over which the mask's gradient is summed, and returns the mask.
  const Grid& choose_mask(Role primal, const std::string& gradient);
  /// For the gradient of a sink or a mask, whose type need not be that of Q.
  void add_side_result(Output output, const Grid& grid, const Places& places);
  void add_result(Output output, const Grid& grid, const Places& places, Dtype stored);

  Recording forward_;
  Semantics semantics_;
  std::vector<oracle::backward::Upstream> upstream_;
  std::optional<oracle::backward::MaskSums> dmask_;
  oracle::backward::Results results_;
  std::map<Output, Dtype> rounded_to_;
  EnumSet<Dtype> fitting_ = kWideDtypes;
  std::vector<Bytes> kept_;
  Notes notes_;
};

}  // namespace attnfuzz::recording
