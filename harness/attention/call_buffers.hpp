// Places attention calls in guarded memory, and takes their results back.
#pragma once

#include "harness/attention/logical.hpp"
#include "harness/memory/guarded_tensors.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

class CallBuffers {
 public:
  /// With `may_use_gpu`, large tensors are laid out and checked on the GPU. With `are_results_given`, the
  /// output and the log-sum-exp are inputs, as in a backward pass.
  CallBuffers(Arena& arena, const Contract& contract, CallGroup group, bool may_use_gpu = false,
              bool are_results_given = false);

  const GuardedTensors& tensors() const { return tensors_; }
  GuardedTensors& tensors() { return tensors_; }
  /// The subject's arguments, apart from the workspace and the stream. They are the same for every call of
  /// the group.
  const AttnfuzzCall& arguments() const { return arguments_; }
  AttnfuzzHostIndices host_indices() const;

  /// Lays out one of the group's calls, with filler wherever no element lies.
  void prepare(const Call& call, const LogicalInputs& inputs) const;
  /// For a backward pass: after prepare(), lays out the results of the forward pass.
  void give(const Call& call, const LogicalOutputs& outputs) const;
  /// After a download: returns the call's outputs. Throws a SubjectFault if a key to append is not in its
  /// slot. `inputs` gets the new rows as the subject has stored them.
  LogicalOutputs collect(const Call& call, LogicalInputs& inputs) const;

 private:
  void add_tensor(Tensor tensor, CallGroup group, bool may_use_gpu, bool are_results_given);
  AttnfuzzTensor add_array(const char* name, AttnfuzzDtype dtype, std::vector<std::int64_t> shape,
                           std::int64_t row_pad = 0) {
    return tensors_.add_array(name, dtype, std::move(shape), contract_.index_alignment, row_pad).passed;
  }
  void add_options();
  void add_descales();
  const PlacedTensor& placed(Tensor tensor) const { return tensors_[name_of(tensor)]; }

  void write_mask(const Call& call, const DenseTensor& bias) const;
  void write_lengths(const Call& call) const;
  void write_table(const Call& call) const;
  void write_floats(const Call& call, const LogicalInputs& inputs) const;

  const Contract& contract_;
  const Call& first_;
  Extents extents_;
  GuardedTensors tensors_;
  AttnfuzzCall arguments_{};
};

}  // namespace attnfuzz::attention
