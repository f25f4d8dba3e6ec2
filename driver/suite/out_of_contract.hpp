// Cases just outside a contract, where a subject should be right or refuse. What it does there is kept apart.
#pragma once

#include <optional>
#include <string>

#include "driver/triage/triage.hpp"

namespace attnfuzz {

/// They have a worker of their own, since what they leave behind in a subject must not spoil cases inside.
class OutsideCases {
 public:
  OutsideCases(const Subject& subject, const WorkerSettings& settings, SubjectResult& result,
               Triage::Keep keep, Excuse excuse)
      : worker_(subject, settings), result_(result), keep_(std::move(keep)), excuse_(std::move(excuse)) {}

  /// Runs and counts the case, and shrinks the first failure for each line of the contract. If that leads to
  /// a case inside the contract which fails by itself, returns it for ordinary triage.
  std::optional<FailingCase> run(const Case& c, const std::string& property, std::int64_t index);

 private:
  Worker worker_;
  SubjectResult& result_;
  Triage::Keep keep_;
  Excuse excuse_;
};

}  // namespace attnfuzz
