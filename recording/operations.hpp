// The operations that a recording can hold. Code outside their folders reaches them only through this table.
#pragma once

#include "recording/judge.hpp"

namespace attnfuzz::recording {

struct OperationReader {
  /// Whether the call belongs to this operation. The first row that says so gets the call.
  bool (*recognises)(const Archive& archive, const Flags& flags);
  /// Whether this names the one input that every call has, such as Q. Calls are counted by that input.
  bool (*is_key_input)(std::string_view name);
  /// Whether this names any tensor of the operation.
  bool (*knows_name)(std::string_view name);
  std::vector<Judged> (*judge)(const RecordedCall& call, const Judging& judging);
};

// Each operation defines its row in its judge.cpp.
extern const OperationReader kAttentionReader;
extern const OperationReader kBackwardReader;
extern const OperationReader kDeltaReader;
extern const OperationReader kMergeReader;

/// What an operation's judge found out about one output. At most one of the last three members is set.
struct Assessment {
  std::string call;  ///< A description of the call in one line.
  Tested tested;
  Tally tally;
  std::vector<std::string> remarks;
  std::optional<Finding> finding;
  std::string why_unjudged;  ///< Why too little was judged for a pass, although nothing was wrong.
  std::string ambiguity;     ///< Why the output may be right, although it did not match.

  /// Adds a remark that these flags would make the cause of the finding part of the expected behaviour.
  void suggest_flags(const std::string& flags);
  SubjectResult result(const Judging& judging, double seconds) const;
};

/// Whether an array at this path is the key input of some operation.
bool starts_call(const std::string& path);

/// Whether some operation has a tensor of this name.
bool is_operation_tensor(std::string_view name);

}  // namespace attnfuzz::recording
