// The part of a contract that all operations on tensors share.
#pragma once

#include "problem/conventions.hpp"
#include "problem/operation.hpp"
#include "problem/result/scope.hpp"
#include "problem/tensor/layout.hpp"

namespace attnfuzz {

namespace limits {
inline constexpr int kHeadSize = 1024;
}  // namespace limits

/// Either a list of sizes, or every multiple of a step up to a limit.
struct Sizes {
  std::vector<int> listed;  ///< These are in ascending order.
  int multiple_of = 1;
  int max = 0;

  bool has(int size) const;
  /// Returns the member closest to `size`. A tie goes to the smaller one.
  int nearest(int size) const;
  std::vector<int> lacking(std::vector<int> sizes) const {
    std::erase_if(sizes, [&](int size) { return has(size); });
    return sizes;
  }

  bool operator==(const Sizes&) const = default;
};

/// Reads or writes the sizes under `key`, none of which may be above `limit`.
void sizes_member(Members& m, const char* key, Sizes& sizes, int limit, bool is_written = true);

struct TensorContract : BasicContract {
  EnumSet<Dtype> dtypes;
  Sizes head_dims{.max = 256};
  int alignment = 16;        ///< In bytes, for the bases and outer strides of the main inputs and the output.
  int index_alignment = 16;  ///< In bytes, for the bases of all other arrays.
  bool strided_columns = false;
  bool strided_lse = false;
  Conventions conventions;

  bool operator==(const TensorContract&) const = default;
};

/// Reads or writes max_work and the keys about alignment and strides.
void memory_members(Members& m, TensorContract& contract);
/// Adds the keys about the log-sum-exp to those. Each operation handles its types, head sizes and features
/// itself.
void shared_members(Members& m, TensorContract& contract);

/// Checks the strides and offset of a tensor that has a column axis and is not in the default layout.
Violation stride_violation(const TensorContract& contract, std::string_view name, const Geometry& geometry,
                           int element_bytes);

/// Notes the common types and head sizes that `found` lacks. They count as refused if `stated` left them to
/// probing.
void exclude_types_and_sizes(const TensorContract& stated, const TensorContract& found, Exclusions& excluded);

}  // namespace attnfuzz
