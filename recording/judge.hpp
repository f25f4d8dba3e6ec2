// Judges a recorded call. `attnfuzz judge` and Python's assert_attention both use this.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "oracle/method.hpp"
#include "problem/result/result.hpp"
#include "recording/calls.hpp"

namespace attnfuzz::recording {

struct Judging {
  oracle::Method method;
  std::optional<std::int64_t> rows;  ///< If set, only a sample of this many rows is judged.
  /// Whether the call is one of many exported cases. If so, remarks that differ between cases are left out.
  bool is_exported = false;
  /// Called with the number of multiply-adds before the oracle starts on them.
  std::function<void(double)> announce = [](double) {};
};

struct Judged {
  std::string output;  ///< The output's name. It is empty unless the flags chose the outputs.
  /// The caller fills in the subject's name, and the file and replay command of a finding.
  SubjectResult result;
  double work = 0;          ///< In multiply-adds. Of several calls that fail alike, the smallest is shown.
  bool has_no_lse = false;  ///< No kernel would give a log-sum-exp with this kind of output.
};

/// Returns the verdict on each output of the call. Throws an Error if the call cannot be read.
std::vector<Judged> judge_call(const RecordedCall& call, const Judging& judging);

}  // namespace attnfuzz::recording
