// The record of a run, from which every kind of report is rendered.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "problem/case.hpp"
#include "problem/result/cause.hpp"
#include "problem/result/outcome.hpp"
#include "problem/result/scope.hpp"

namespace attnfuzz {

/// How a fault depends on one dimension of its smallest case, such as the KV length.
struct Boundary {
  std::string dimension;
  // The values that were tried, in ascending order.
  std::vector<std::string> fails;
  std::vector<std::string> passes;
  std::string text;  ///< Such as "fails from 8,192 keys". It is empty if every value fails.
};

/// One fault, however many cases showed it.
struct Finding {
  std::string property;
  Failure failure;
  Case smallest;
  Features needs;  ///< The features left in the smallest case.
  std::int64_t failing_cases = 1;

  std::int64_t case_index = -1;  ///< The index of the first case that showed it, or -1 for a saved case.
  std::int64_t requests_before = 0;
  int shrink_runs = 0;
  double shrink_seconds = 0;
  bool shrink_finished = true;

  int reruns = 0;  ///< How often the smallest case ran again, each time in a fresh worker.
  int reproduced = 0;

  /// Describes a fuzzer's input that was shrunk as bytes, apart from any case that it decodes to.
  std::string input;
  std::int64_t bytes_before = -1;

  std::string contract_hint;  ///< A line of the contract under which the case would not arise.
  std::string outside_line;   ///< For a generated case just outside the contract: the line that it loosens.
  std::string file;           ///< Empty if the case could not be saved.
  std::string replay;         ///< A command for a shell.
  std::string script;         ///< The path of a script that shows the fault without attnfuzz, or empty.

  std::string recorded_call;  ///< Describes the call of a recording, which has no case.
  /// This is set for a wrong output or log-sum-exp.
  std::optional<Explanation> explanation;
  /// These divide `needs` by whether the smallest case passes or still fails once the feature is removed.
  Features passes_without;
  Features fails_without;
  std::vector<Boundary> boundaries;
  /// The smallest case that contradicts a cause which fits `smallest`, if there is one.
  std::optional<Case> refuting;
  std::string refuting_file;
};

struct PropertyCount {
  std::string name;
  std::int64_t cases = 0;
  std::int64_t failed = 0;
  std::int64_t compared_bitwise = 0;
};

/// What a fuzzer's jobs did together.
struct Fuzzing {
  int jobs = 0;
  std::int64_t executions = 0;
  std::int64_t reached = 0;  ///< Executions in which the code under test had work to do.
  double seconds = 0;
  double cpu_seconds = 0;  ///< This leaves out the time of a subject's worker.
  std::int64_t kept = 0;   ///< Inputs in the working corpus.
};

/// Counts the outcomes of the cases just outside the contract.
struct OutsideCounts {
  std::int64_t right = 0;
  std::int64_t refused = 0;
  std::int64_t failed = 0;
};

struct KnownCount {
  std::string reason;
  std::int64_t matched = 0;  ///< Cases for which its condition holds.
  std::int64_t failed = 0;   ///< Those of them that it excused.
};

struct SubjectResult {
  std::string subject;
  std::string device;
  std::string contract;  ///< As JSON; empty for a recording.
  bool probed = false;

  std::int64_t passed = 0;
  std::int64_t failed = 0;
  std::int64_t too_large = 0;    ///< Not run, because of the contract's max_work.
  std::int64_t sampled = 0;      ///< Judged on a sample of their rows.
  std::int64_t outside = 0;      ///< Saved cases outside the contract, which were refused or not run.
  std::int64_t unlike_vllm = 0;  ///< Right plans that are not vLLM's exact choice.
  std::vector<PropertyCount> properties;
  std::map<Feature, std::int64_t> features;  ///< Passing cases that exercised each feature of the contract.
  Tally tally;
  std::vector<Finding> findings;
  std::optional<Fuzzing> fuzzing;
  Scope scope;

  /// Cases that had no fault but do not count as passes, because most of a request's output was not judged.
  std::int64_t unjudged = 0;
  std::string why_unjudged;  ///< The reason in one such case.
  /// Those of `too_large` and `outside` that were never meant as evidence, such as the corpus's other cases.
  std::int64_t meant_for_others = 0;
  std::int64_t thinned = 0;   ///< Cases too large for a slow device, which a thin case replaced.
  std::int64_t warm_ups = 0;  ///< As in Outcome.
  /// Claimed features whose turn had not come when a time limit ended the run.
  Features cut_off;

  OutsideCounts just_outside;
  std::vector<Finding> outside_findings;
  std::int64_t excused = 0;  ///< Cases that failed in a known way.
  /// Cases that meet the condition of some known failure, whether or not they failed.
  std::int64_t excusable = 0;
  std::vector<KnownCount> known;

  std::vector<std::string> remarks;
  /// Why the subject has no verdict, unless it has findings.
  std::string trouble;
  double seconds = 0;
};

inline std::int64_t cases_done(const SubjectResult& result) {
  const OutsideCounts& apart = result.just_outside;
  return result.passed + result.failed + result.excused + result.unjudged + result.too_large +
         result.outside + apart.right + apart.refused + apart.failed;
}

inline std::int64_t cases_run(const SubjectResult& result) {
  return result.passed + result.failed + result.excused + result.unjudged;
}

inline std::int64_t cases_skipped(const SubjectResult& result) {
  return result.too_large + result.outside - result.meant_for_others;
}

/// The claimed features that no passing case exercised.
Features unreached_features(const SubjectResult& result);

/// Says why the counts are too little evidence for a pass, or is empty if they are enough. It uses only
/// counts that add up over shards, so joined shards get the same verdict as a single run.
std::string lack_of_evidence(const SubjectResult& result);

/// The numbers are the program's exit codes.
enum class Status { pass, fail, no_verdict };
constexpr auto names(Status) { return std::array{"pass", "fail", "no-verdict"}; }

inline Status status_of(const SubjectResult& result) {
  if (!result.findings.empty()) return Status::fail;
  return result.trouble.empty() && lack_of_evidence(result).empty() ? Status::pass : Status::no_verdict;
}

struct Result {
  std::string command;
  std::uint64_t seed = 0;
  int generator_version = 0;
  std::string oracle;
  int shard = 1;
  int shards = 1;
  std::vector<SubjectResult> subjects;
  std::string trouble;  ///< What cut the run short, or kept it from starting.
  double seconds = 0;
  bool must_finish = false;  ///< If set, a run that was cut short has no verdict, even with findings.
  int merged_shards = 0;     ///< How many shards' results were joined to make this one.
};

/// Says why the subject has no verdict, or why its findings may be incomplete. Otherwise it is empty.
inline std::string trouble_of(const SubjectResult& result) {
  return result.trouble.empty() && result.findings.empty() ? lack_of_evidence(result) : result.trouble;
}

inline Status status_of(const Result& result) {
  bool found = false;
  bool incomplete = !result.trouble.empty() || result.subjects.empty();
  for (const SubjectResult& subject : result.subjects) {
    found = found || !subject.findings.empty();
    incomplete = incomplete || !trouble_of(subject).empty();
  }
  if (incomplete && (result.must_finish || !found)) return Status::no_verdict;
  return found ? Status::fail : Status::pass;
}

}  // namespace attnfuzz
