// From a recorded call to its verdict. `attnfuzz judge` and Python's assert_attention both end here.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "oracle/attention/inputs.hpp"
#include "problem/result/result.hpp"
#include "recording/calls.hpp"

namespace attnfuzz::recording {

struct Judging {
  oracle::Method method;
  std::optional<std::int64_t> rows;  ///< If set, only so many rows are judged.
  /// The call is one of many exported cases, so remarks that would differ for each are left out.
  bool is_exported = false;
  /// This is told the multiply-adds of the call before they are done.
  std::function<void(double)> announce = [](double) {};
};

struct Judged {
  std::string output;  ///< Its name; empty for the one that the file itself calls its output.
  /// It lacks the subject's name, and its finding lacks a file and a command.
  SubjectResult result;
  double work = 0;
};

/// The verdict on each output of a call of attention, or of a merge. Throws an Error if the call cannot be
/// read.
std::vector<Judged> judge_call(const RecordedCall& call, const Judging& judging);

}  // namespace attnfuzz::recording
