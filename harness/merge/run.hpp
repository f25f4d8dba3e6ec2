// Places a merge in guarded device memory, has a subject do it, and takes the result back.
#pragma once

#include <attnfuzz/subject.h>

#include <array>
#include <functional>
#include <optional>
#include <span>

#include "harness/attention/logical.hpp"
#include "harness/memory/buffer.hpp"
#include "oracle/merge/merge.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

/// In a library built for version 1.0, the structure ends before that member.
inline bool merges(const AttnfuzzSubject& subject) {
  return subject.abi_minor >= 1 && subject.merge != nullptr;
}

/// A merge's tensors in logical order, with no strides.
struct MergeTensors {
  /// Makes the parts. The result is empty.
  MergeTensors(MergeCase merge, const Contract& contract);

  DenseTensor& operator[](MergeTensor tensor) { return all.at(static_cast<std::size_t>(tensor)); }
  const DenseTensor& operator[](MergeTensor tensor) const { return all.at(static_cast<std::size_t>(tensor)); }

  /// The first of the result's tensors with an element that was never written.
  std::optional<MergeTensor> unwritten() const;
  /// Points into this.
  oracle::Merged view() const;

  MergeCase c;
  Conventions conventions;
  LseLayout lse_layout;
  std::array<DenseTensor, names(MergeTensor{}).size()> all;
};

Explanation explain(std::span<const MergeTensors> observed);

struct MergeRun {
  const AttnfuzzSubject& subject;
  const Contract& contract;
  Arena& arena;
  oracle::Precision precision;
  /// Told true when control passes to the subject, and false when its work is done.
  std::function<void(bool)> in_subject;
  std::optional<MergeTensors>* seen;  ///< If not null, it gets the tensors before they are judged.
};

/// Sets the outcome's counts, and throws a SubjectFault if the subject is at fault.
void run_merge(const MergeRun& run, const MergeCase& c, Outcome& outcome);

}  // namespace attnfuzz
