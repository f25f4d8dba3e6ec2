// Places calls in guarded device memory, and takes their results back.
#pragma once

#include <attnfuzz/subject.h>

#include <array>
#include <optional>
#include <span>

#include "harness/attention/logical.hpp"
#include "harness/memory/buffer.hpp"
#include "problem/attention/shapes.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

/// What unused memory of an input holds.
float filler_value(Filler filler, Dtype dtype);

/// What outputs start as: a NaN with a payload that no arithmetic gives.
std::array<std::byte, 4> unwritten_mark(Dtype dtype);

/// Whether an element still holds the NaN that outputs start with.
bool is_unwritten(Dtype dtype, const std::byte* element);

/// The buffers of one group of calls.
class CallBuffers {
 public:
  CallBuffers(Arena& arena, const Contract& contract, CallGroup group);

  /// All but the workspace and the stream. The same for every call of the group.
  const AttnfuzzCall& arguments() const { return arguments_; }
  AttnfuzzHostIndices host_indices() const;

  /// Lays out one of the group's calls on the host, with poison wherever no element lies.
  void prepare(const Call& call, const LogicalInputs& inputs);
  void upload() const;
  void download() const;

  /// After download(): the call's outputs. Throws a SubjectFault if a key to append is not in its slot.
  LogicalOutputs collect(const Call& call, const LogicalInputs& inputs);
  /// After collect(): throws a SubjectFault if anything else has changed.
  void check_the_rest() const;

 private:
  void add_tensor(Tensor tensor, CallGroup group);
  AttnfuzzTensor add_array(Role role, AttnfuzzDtype dtype, std::initializer_list<std::int64_t> shape,
                           std::int64_t row_pad = 0);
  void add_descales(const Fp8& fp8);
  Buffer& buffer(Role role) { return *buffers_.at(static_cast<std::size_t>(role)); }
  Buffer& buffer(Tensor tensor);
  const Geometry& geometry(Tensor tensor) const { return geometries_.at(static_cast<std::size_t>(tensor)); }

  void write_input(const Call& call, Tensor tensor, const DenseTensor& values);
  void write_mask(const Call& call, const DenseTensor& bias);
  void write_lengths(const Call& call);
  void write_table(const Call& call);
  void write_floats(const Call& call);
  void take_appended(const Call& call, Tensor tensor, const DenseTensor& values);
  DenseTensor take_output(const Call& call, Tensor tensor);

  Arena& arena_;
  const Contract& contract_;
  const Call& first_;
  Extents extents_;
  std::array<Geometry, names(Tensor{}).size()> geometries_;
  std::array<std::optional<Buffer>, names(Role{}).size()> buffers_;
  AttnfuzzCall arguments_{};
};

}  // namespace attnfuzz
