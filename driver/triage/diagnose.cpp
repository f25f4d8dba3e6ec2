#include "driver/triage/diagnose.hpp"

#include <algorithm>

#include "harness/worker/interrupt.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/merge/draw.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

/// Probes read as many keys a run as V has columns. They get between these many runs, as many as the budget
/// allows.
constexpr std::int64_t kFewestProbes = 2;
constexpr std::int64_t kMostProbes = 32;
constexpr std::int64_t kProbeBudget = std::int64_t{1} << 26;

/// A case with more work than this is evidence enough.
constexpr std::int64_t kMostAlikeWork = std::int64_t{1} << 28;

constexpr int kTriesToFail = 3;

bool is_wrong_value(const std::optional<Failure>& failure) { return failure && is_numerical(failure->fault); }

struct FurtherCase {
  Purpose purpose;
  Case c;
};

class Diagnosis {
 public:
  Diagnosis(Worker& worker, Finding& finding)
      : worker_(worker),
        finding_(finding),
        case_(finding.smallest),
        index_(finding.failure.call),
        outside_(violation(worker.subject().contract, case_)) {}

  void explain() {
    std::vector<FurtherCase> trials;
    if (case_.merge) {
      for (MergeCase& like : merges_like(*case_.merge, worker_.subject().contract)) {
        if (Case c{.merge = std::move(like)}; can_run(c)) trials.push_back({Purpose::alike, std::move(c)});
      }
    } else {
      add_alike(trials);
      add_probes(trials);
    }
    for (int tries = kTriesToFail; tries > 0;) {
      const Outcome outcome = worker_.observe(case_, index_, Purpose::failing);
      if (!is_wrong_value(outcome.failure) || outcome.failure->call != index_) {
        --tries;
        worker_.stop();
        continue;
      }
      const auto fatal = std::find_if(trials.begin(), trials.end(), [&](const FurtherCase& trial) {
        return worker_.observe(trial.c, index_, trial.purpose).ends_worker();
      });
      if (fatal == trials.end()) {
        // An element that was never written, under an infinite bound, has nothing to explain.
        if (Explanation found = worker_.explain(); !found.where.empty())
          finding_.explanation = std::move(found);
        return;
      }
      // What the worker had kept went with it. The later trials of that kind would most likely end it too.
      trials.erase(fatal, std::find_if(fatal, trials.end(), [&](const FurtherCase& trial) {
                     return trial.purpose != fatal->purpose;
                   }));
    }
  }

  void find_needs() {
    for (const Feature feature : finding_.needs.members()) {
      Case without = case_;
      remove_feature(without, feature, worker_.subject().contract);
      if (!can_run(without) || features_used(without).has(feature)) continue;
      const Outcome outcome = worker_.run(without);
      const bool same = outcome.failed_with(finding_.failure.fault) ||
                        (is_wrong_value(outcome.failure) && is_wrong_value(finding_.failure));
      finding_.passes_without.set(feature, !outcome.failure && !outcome.skipped);
      finding_.fails_without.set(feature, same);
    }
  }

  /// Else a stale scale would pass for one that is always ignored.
  void try_alone() {
    if (index_ == 0 || !finding_.explanation) return;
    const Case alone{{call()}};
    if (!can_run(alone)) return;
    worker_.stop();
    const Outcome outcome = worker_.run(alone);
    if (outcome.failure || outcome.skipped) return;
    for (Cause& cause : finding_.explanation->causes) cause.text.insert(0, "after an earlier call, ");
    finding_.explanation->where.emplace_back(
        "alone in a fresh worker the call is right, so an earlier one leaves something behind");
  }

  /// What such a case leaves in a process must not reach another finding's runs, nor theirs this one.
  void isolate() {
    if (case_.calls.size() > 1 || outside_) worker_.stop();
  }

 private:
  const Call& call() const { return case_.calls[index_]; }

  bool can_run(const Case& c) const {
    if (!is_valid(c) || !worker_.affords(c)) return false;
    const auto line = violation(worker_.subject().contract, c);
    return !line || line == outside_;
  }

  /// With more rows and keys in each request, and nothing else new.
  Case longer(int rows, int keys) const {
    Case c = case_;
    Call& changed = c.calls[index_];
    for (Request& request : changed.requests) {
      request.q_len += rows;
      request.kv_len += keys;
    }
    repair(changed);
    share_pools(c);
    return c;
  }

  /// A shrunk case is so small that many readings fit it. These tell them apart, and refute those that fit by
  /// chance.
  void add_alike(std::vector<FurtherCase>& trials) const {
    struct Change {
      int rows;
      int keys;
      int window;
      std::optional<Values> values;
    };
    const std::uint32_t seed = call().values.seed + 1;
    if (work_of(case_) > kMostAlikeWork) return;
    for (const Change& change :
         {Change{6, 29, 0},
          {17, 70, 7, Values{seed}},
          {3, 41, 7, Values{.seed = seed, .scores = ScorePattern::flat, .v = ValuePattern::stripes}}}) {
      for (const auto& [rows, keys] : {std::pair{change.rows, change.keys}, {0, change.keys}, {0, 0}}) {
        Case c = longer(rows, keys);
        Call& changed = c.calls[index_];
        changed.values = change.values.value_or(changed.values);
        for (int* window : {&changed.options.window_left, &changed.options.window_right}) {
          if (*window >= 0 && *window < limits::kLength) *window += change.window;
        }
        if (c == case_ || !can_run(c)) continue;
        trials.push_back({Purpose::alike, std::move(c)});
        break;
      }
    }
  }

  /// Where the case's own probes are, if it has any, and then from both ends of the longest request inwards.
  void add_probes(std::vector<FurtherCase>& trials) const {
    const int size = call().heads.v_size;
    // Where V is inside K, other values of it can mean other weights.
    if (call().v_in_k && scores_use_latent(call().values)) return;
    const int blocks = (extents_of(call()).max_kv_len + size - 1) / size;
    const std::int64_t most = std::clamp(kProbeBudget / (work_of(case_) + 1), kFewestProbes, kMostProbes);
    std::vector<int> chosen;
    const auto choose = [&](int block) {
      const bool is_new = std::find(chosen.begin(), chosen.end(), block) == chosen.end();
      if (is_new && block >= 0 && block < blocks && std::ssize(chosen) < most) chosen.push_back(block);
    };
    for (const int key : call().values.probes) {
      choose(key / size);
      choose(key / size + 1);
    }
    for (int n = 0; n < most; ++n) choose(n % 2 == 0 ? blocks - 1 - n / 2 : n / 2);
    for (const int block : chosen) {
      Case c = case_;
      Values& values = c.calls[index_].values;
      values.v = ValuePattern::probe;
      values.v_gain = 1;
      values.probes = {size * block};
      if (can_run(c)) trials.push_back({Purpose::probe, std::move(c)});
    }
  }

  Worker& worker_;
  Finding& finding_;
  const Case& case_;
  int index_;
  std::optional<std::string> outside_;
};

}  // namespace

std::optional<std::string> diagnose(Worker& worker, Finding& finding) {
  if (finding.smallest == Case{} || finding.failure.fault == Fault::hang) return std::nullopt;
  try {
    Diagnosis diagnosis(worker, finding);
    diagnosis.isolate();
    if (is_wrong_value(finding.failure)) diagnosis.explain();
    // That a case passed says nothing of a fault that comes and goes.
    if (finding.reproduced == finding.reruns) {
      diagnosis.find_needs();
      diagnosis.try_alone();
    }
    diagnosis.isolate();
  } catch (const Interrupted&) {
    return "the search for a cause was interrupted";
  } catch (const Error& error) {
    return std::string("the search for a cause ended early: ") + error.what();
  }
  return std::nullopt;
}

}  // namespace attnfuzz
