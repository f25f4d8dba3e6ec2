#pragma once

#include "recording/judge.hpp"

namespace attnfuzz::recording {

/// What judge_call() does for a merge.
std::vector<Judged> judge_merges(const RecordedCall& call, const Judging& judging);

}  // namespace attnfuzz::recording
