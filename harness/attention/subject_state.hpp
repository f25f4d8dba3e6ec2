// Takes an attention subject through its setup, and makes the steps that launch it.
#pragma once

#include "harness/session.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

class SubjectState {
 public:
  /// Calls the subject's `setup` for these calls, reserves its workspace, and registers its `teardown`.
  SubjectState(Session& session, std::span<const Call> calls, const Contract& contract);

  /// Selects the stream, and adds it and the workspace to `arguments`, which must outlive the steps. The
  /// caller sets `judge`.
  Steps steps_for(AttnfuzzCall& arguments, const AttnfuzzHostIndices& host, Launch launch,
                  const char* run_name = "run") const;

 private:
  Session& session_;
  bool zeroes_workspace_;
  void* state_ = nullptr;
  std::byte* workspace_ = nullptr;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace attnfuzz::attention
