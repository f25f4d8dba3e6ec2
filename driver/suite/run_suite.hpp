// Running generated or saved cases on one subject.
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

/// A place between two generated cases. With the result so far, it is all that a run needs to go on.
struct SuitePosition {
  std::int64_t next_case = 0;
  int triage_cost = 0;
  double seconds = 0;  ///< Not yet in the result.
  /// How the next case failed, if that was seen and not yet sorted. A race may not show a second time.
  std::optional<Outcome> failed;
  std::vector<std::int64_t> earlier;  ///< As in a Trial.
};

struct SuiteSettings {
  std::uint64_t seed = 1;
  std::int64_t cases = 0;  ///< Of all shards together.
  std::optional<double> seconds;
  int shard = 1;
  int shards = 1;
  int jobs = 1;
  std::vector<std::string> properties;  ///< Empty for all.
  bool strict = false;                  ///< Failures just outside the contract are faults too.
  bool fail_fast = false;               ///< No case is drawn after the first finding.
  bool shrink = true;
  std::vector<KnownFailure> known;
  std::vector<std::string> gpus;  ///< For the workers to take in turn. Empty leaves the choice to CUDA.
  std::optional<SuitePosition> from;
};

struct SuiteObserver {
  Triage::Keep keep = [](Finding&) {};
  std::function<void(const SubjectResult&)> progress = [](const SubjectResult&) {};
  /// Told of places to go on from: at each failure and new finding, every second, and where a run is cut
  /// short.
  std::function<void(const SubjectResult&, const SuitePosition&)> checkpoint;
};

/// A result with the subject's name and contract, and nothing counted yet.
SubjectResult empty_result(const Subject& subject);

/// The contract must leave nothing unstated. Adds to `result`; trouble and interrupts end up in it too.
void run_suite(const Subject& subject, const WorkerSettings& worker, const SuiteSettings& settings,
               const SuiteObserver& observer, SubjectResult& result);

/// What to do with a saved case that is outside the subject's contract.
enum class OutOfContract {
  run,
  skip,    ///< Unless it is just outside, and the run is strict.
  name,    ///< The same, with a remark for each.
  corpus,  ///< Skip it, and too large a case as well, which otherwise leaves no verdict.
};

/// Runs each case as it is, without shrinking. Of the settings, `strict` and `known` apply.
void run_saved(const Subject& subject, const WorkerSettings& worker, std::span<const SavedCase> cases,
               OutOfContract out_of_contract, const SuiteSettings& settings, const SuiteObserver& observer,
               SubjectResult& result);

}  // namespace attnfuzz
