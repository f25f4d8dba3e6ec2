// Counting outcomes into a subject's result.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "driver/triage/finding.hpp"
#include "problem/gate/known_failure.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

class ResultCounter {
 public:
  ResultCounter(SubjectResult& result, std::span<const KnownFailure> known);

  /// Makes the property show in the result even if no case of it runs.
  PropertyCount& count_of(const std::string& property);

  /// Returns whether the outcome is a failure that no known one excuses.
  bool record(const Case& c, const Outcome& outcome, const std::string& property);

  Excuse excuse() const;

 private:
  SubjectResult& result_;
  std::span<const KnownFailure> known_;
};

/// Keeps the reason that sorts first, so that the choice does not depend on how cases are spread over shards.
void keep_reason_for_unjudged(SubjectResult& result, const std::string& reason);

/// Runs `body`, and turns whatever ends it early into the result's trouble.
void guarded(SubjectResult& result, const std::function<void()>& body);

/// For --strict: failures just outside the contract become findings like any other.
void hold_strictly(SubjectResult& result);

}  // namespace attnfuzz
