// Runs and separately counts cases just outside a contract, which a subject should get right or refuse.
#pragma once

#include <optional>
#include <string>

#include "driver/suite/run_suite.hpp"

namespace attnfuzz {

/// These cases have their own worker, so that any state that they corrupt cannot affect the other cases.
class OutsideCases {
 public:
  OutsideCases(const Subject& subject, const WorkerSettings& settings, SubjectResult& result,
               const SuiteObserver& observer, Excuse excuse)
      : worker_(subject, settings), result_(result), observer_(observer), excuse_(std::move(excuse)) {}

  /// Runs and counts the case, and shrinks the first failure for each key of the contract. If shrinking
  /// reaches a case inside the contract that fails in a fresh worker, this returns it for normal triage.
  std::optional<FailingCase> run(const Case& c, const std::string& property, std::int64_t index);

 private:
  Worker worker_;
  SubjectResult& result_;
  const SuiteObserver& observer_;
  Excuse excuse_;
};

}  // namespace attnfuzz
