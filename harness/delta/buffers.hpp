// Places one call of the delta rule in guarded memory, and takes its results back.
#pragma once

#include "harness/delta/logical.hpp"
#include "harness/memory/guarded_tensors.hpp"
#include "problem/delta/contract.hpp"

namespace attnfuzz::delta {

class Buffers {
 public:
  Buffers(Arena& arena, const Contract& contract, const LogicalCall& logical);

  const GuardedTensors& tensors() const { return tensors_; }
  /// The caller sets the stream.
  const AttnfuzzDelta& arguments() const { return arguments_; }

  /// After a download, this moves the output and the states into `logical`.
  void take(LogicalCall& logical) const;
  /// After take(), it throws a SubjectFault if any other byte has changed.
  void check_the_rest() const;

 private:
  void add_tokens(const LogicalCall& logical);
  void add_states(const LogicalCall& logical);
  void add_indices();
  AttnfuzzTensor add_numbers(std::string_view name, AttnfuzzDtype dtype, std::vector<std::int64_t> shape,
                             std::span<const std::byte> bytes);
  const PlacedTensor& add_state(std::string_view name, bool is_output, const States& held);
  RowMap rows() const;

  const Contract& contract_;
  const Call& call_;
  GuardedTensors tensors_;
  AttnfuzzDelta arguments_{};
};

}  // namespace attnfuzz::delta
