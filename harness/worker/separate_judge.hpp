// Judges what an untrusted subject left in memory, in a process that never loads that subject.
#pragma once

#include <memory>

#include "harness/worker/process.hpp"
#include "harness/worker/protocol.hpp"

namespace attnfuzz {

class SeparateJudge {
 public:
  /// `command` starts a native worker. The process starts on first use.
  SeparateJudge(Command command, std::string contract)
      : command_(std::move(command)), contract_(std::move(contract)) {}

  /// Of the answer from the subject's process, only the images and a failure are believed. With a `call` of
  /// -1, nothing is kept for explain().
  Outcome judge(ObserveRequest request, CaseAnswer answer);
  Explanation explain();

 private:
  std::string ask(Tag tag, std::string_view body);

  Command command_;
  std::string contract_;
  std::unique_ptr<Process> process_;
};

}  // namespace attnfuzz
