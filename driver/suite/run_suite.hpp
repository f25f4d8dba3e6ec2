// Runs generated or saved cases on one subject.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "driver/suite/saved_cases.hpp"
#include "driver/triage/triage.hpp"
#include "harness/worker/worker.hpp"
#include "problem/gate/known_failure.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz {

/// A position between two generated cases. A run can resume from this and the result so far.
struct SuitePosition {
  std::int64_t next_case = 0;
  int triage_cost = 0;
  double seconds = 0;  ///< The time so far, which the result does not include yet.
  /// The next case's failure, if it was seen but not yet triaged. It is kept because a race may not recur.
  std::optional<Outcome> failed;
  std::vector<std::int64_t> earlier;  ///< The same as Trial::earlier.
};

struct SuiteSettings {
  std::uint64_t seed = 1;
  std::int64_t cases = 0;  ///< The total over all shards.
  std::optional<double> seconds;
  int shard = 1;
  int shards = 1;
  int jobs = 1;
  std::vector<std::string> properties;  ///< Empty for all.
  std::string like;                     ///< The text of a model's configuration, or empty.
  bool strict = false;                  ///< Failures just outside the contract are faults too.
  bool fail_fast = false;               ///< No case is drawn after the first finding.
  bool shrink = true;
  std::vector<KnownFailure> known;
  std::vector<std::string> gpus;  ///< Assigned to the workers in turn. If empty, CUDA chooses.
  std::optional<SuitePosition> from;
};

struct SuiteObserver {
  Triage::Keep keep = [](Finding&, const Diagnose&) {};
  std::function<void(const SubjectResult&)> progress = [](const SubjectResult&) {};
  /// This is called at each failure and new finding, every second, and when a run is interrupted.
  std::function<void(const SubjectResult&, const SuitePosition&)> checkpoint;
  /// This is called before a failing case is shrunk.
  std::function<void(const FailingCase&)> shrinking;
  /// This may be called from any thread, to start the slow work of `keep` for a finding that may follow.
  Foresee foresee;
};

SubjectResult empty_result(const Subject& subject);

/// Adds the outcomes, and any error or interrupt, to `result`. The contract must have no unstated fields.
void run_suite(const Subject& subject, const WorkerSettings& worker, const SuiteSettings& settings,
               const SuiteObserver& observer, SubjectResult& result);

/// What to do with a saved case that is outside the subject's contract.
enum class OutOfContract {
  run,
  skip,    ///< Skip it, unless it is just outside the contract and the run is strict.
  name,    ///< Do the same, and add a remark for each skipped case.
  corpus,  ///< Always skip it. Also skip a case that is too large, which otherwise means no verdict.
};

/// Runs each case without shrinking it. Only `strict`, `known` and `jobs` of the settings apply.
void run_saved(const Subject& subject, const WorkerSettings& worker, std::span<const SavedCase> cases,
               OutOfContract out_of_contract, const SuiteSettings& settings, const SuiteObserver& observer,
               SubjectResult& result);

}  // namespace attnfuzz
