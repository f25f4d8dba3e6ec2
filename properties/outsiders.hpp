// Cases just outside a contract, where a subject should be right or refuse. What it does there is kept apart.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "properties/triage.hpp"

namespace attnfuzz {

class OutsideCases {
 public:
  OutsideCases(Worker& worker, SubjectResult& result, Triage::Keep keep, Excuse excuse)
      : worker_(worker), result_(result), keep_(std::move(keep)), excuse_(std::move(excuse)) {}

  /// Counts the outcome, and shrinks the first failure for each line of the contract. If that shrinks to a
  /// case inside the contract, returns it for ordinary triage.
  std::optional<FailingCase> add(const Case& c, const Outcome& outcome, const std::string& property,
                                 std::int64_t index);

 private:
  Worker& worker_;
  SubjectResult& result_;
  Triage::Keep keep_;
  Excuse excuse_;
  std::map<std::string, std::size_t> finding_of_line_;
};

}  // namespace attnfuzz
