// Sorting a file's names into calls. A nested file can hold several calls, and several outputs of each.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "recording/flags.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::recording {

struct RecordedCall {
  std::string place;  ///< Where it lies in the file, such as "layers/3". It is empty for a file's only call.
  /// Known names have lost their paths, and what the flags ignore is gone.
  Archive archive;
  /// If the call has several outputs and the caller chose none, these name them all.
  Flags flags;
};

/// Whether an array at this path is a call's Q, or the first log-sum-exp of a merge.
bool starts_call(const std::string& path);

/// There is always at least one. Throws an Error for a name that could belong to several calls, or for two
/// arrays that have the same claim to a role.
std::vector<RecordedCall> calls_in(Archive archive, const Flags& flags);

}  // namespace attnfuzz::recording
