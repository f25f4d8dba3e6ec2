// Counts the outcomes of cases in a subject's result.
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

  /// Adds the property to the result if it is missing, so that it is listed even if none of its cases runs.
  PropertyCount& count_of(const std::string& property);

  /// Counts the outcome. Returns true if it is a failure that matches no known failure.
  bool record(const Case& c, const Outcome& outcome, const std::string& property);

  Excuse excuse() const;

 private:
  SubjectResult& result_;
  std::span<const KnownFailure> known_;
};

/// Keeps the reason that sorts first, so that the choice does not depend on how cases are spread over shards.
void keep_reason_for_unjudged(SubjectResult& result, const std::string& reason);

/// Runs `body`. If an Error or an interrupt ends it, the reason is stored in `result.trouble`.
void catch_errors(SubjectResult& result, const std::function<void()>& body);

}  // namespace attnfuzz
