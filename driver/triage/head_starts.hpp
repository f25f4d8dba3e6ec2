// Investigates failures that the workers have met while triage is still busy with an earlier case.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "driver/triage/investigation.hpp"

namespace attnfuzz {

/// Triage takes the failures in order, so that its findings do not depend on timing. This only guesses which
/// cases it will need, namely the first of each kind of failure. Any thread may use it.
class HeadStarts {
 public:
  HeadStarts(const Subject& subject, WorkerSettings settings, Excuse excuse, Foresee foresee)
      : subject_(subject),
        settings_(std::move(settings)),
        excuse_(std::move(excuse)),
        foresee_(std::move(foresee)) {}

  /// Starts to investigate the case, unless an earlier one has failed in the same way.
  void offer(FailingCase failing);

  /// Returns the investigation of this very failure, or null. Those of earlier cases are abandoned.
  std::unique_ptr<Investigation> take(const FailingCase& failing);

 private:
  const Subject& subject_;
  const WorkerSettings settings_;
  const Excuse excuse_;
  const Foresee foresee_;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Investigation>> under_way_;  ///< By the kind of failure.
  std::set<std::string> finished_;
};

}  // namespace attnfuzz
