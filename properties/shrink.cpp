#include "properties/shrink.hpp"

#include <rapidcheck/seq/Transform.h>

#include <algorithm>
#include <set>
#include <unordered_set>

#include "harness/worker/interrupt.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz {
namespace {

constexpr std::int64_t kEffort = 6000;

/// Estimates the cost of one run, in GPU milliseconds. Restarting a worker is expensive.
std::int64_t effort_of(const Case& c, const Outcome& outcome, const ShrinkCosts& costs) {
  const int restart = outcome.failed_with(Fault::hang) ? 100 : outcome.ends_worker() ? costs.per_crash : 0;
  Tested sizes;
  sizes.add(sizes_of(c));
  const std::int64_t work = costs.speed == Speed::gpu    ? std::min<std::int64_t>(work_of(c) >> 25, 20)
                            : costs.speed == Speed::host ? std::min<std::int64_t>(work_of(c) >> 22, 100)
                                                         : std::min<std::int64_t>(work_of(c) >> 19, 60);
  // The limits above keep the budget for slow emulation. A call of gigabytes takes seconds on any host.
  const std::int64_t huge = costs.speed == Speed::host ? work_of(c) >> 27 : 0;
  return 1 + costs.per_run + restart + work + huge + (sizes.largest_batch >> 9);
}

struct OutOfEffort {};

/// For a subject that compiles, each new configuration costs seconds. So their number is limited, and a
/// change of configuration that once made the failure disappear is not tried again.
class CompileBudget {
 public:
  explicit CompileBudget(const Case& start) { admit(start); }

  bool allows(const Case& from, const Case& to) const {
    const bool known =
        std::ranges::all_of(configurations_of(to), [&](const auto& one) { return compiled_.contains(one); });
    return known || (compiled_.size() < kMost && !unhelpful_.contains(change(from, to)));
  }

  void record(const Case& from, const Case& to, bool still_fails) {
    admit(to);
    if (!still_fails) unhelpful_.insert(change(from, to));
  }

 private:
  static constexpr std::size_t kMost = 48;

  void admit(const Case& c) {
    for (const Configuration& one : configurations_of(c)) compiled_.insert(one);
  }

  /// Returns the last call's new configuration, with INT64_MIN for each entry that has not changed.
  static Configuration change(const Case& from, const Case& to) {
    const Configuration before = configurations_of(from).back();
    Configuration after = configurations_of(to).back();
    for (std::size_t i = 0; i < after.size(); ++i) after[i] = after[i] == before[i] ? INT64_MIN : after[i];
    return after;
  }

  std::set<Configuration> compiled_;
  std::set<Configuration> unhelpful_;
};

/// Shorter lengths are tried with several kinds of values, to reveal a wrong result. For a crash or an
/// exception, sizes that passed once are not tried again with the same features or with fewer.
class PassedSizes {
 public:
  explicit PassedSizes(bool is_used) : is_used_(is_used) {}

  bool has(const Case& c) const {
    if (passed_.empty()) return false;
    const std::vector<CallSizes> sizes = sizes_of(c);
    const Features features = features_used(c);
    return std::ranges::any_of(
        passed_, [&](const auto& one) { return one.first == sizes && one.second.has_all(features); });
  }
  void add(const Case& smallest, const Case& c) {
    if (is_used_ && sizes_of(c) != sizes_of(smallest)) passed_.emplace_back(sizes_of(c), features_used(c));
  }

 private:
  bool is_used_;
  std::vector<std::pair<std::vector<CallSizes>, Features>> passed_;
};

}  // namespace

Shrunk shrink(const Case& failing, const Failure& failure, const Contract& contract,
              const std::function<Outcome(const Case&)>& run, const ShrinkCosts& costs,
              const LookAhead& look_ahead) {
  Shrunk result{failing, failure};
  std::int64_t effort = 0;
  // Besides saving runs, this keeps edits that undo each other from going round in circles.
  std::unordered_set<std::size_t> tried{std::hash<std::string>()(compact_case_text(failing))};
  CompileBudget compiles(failing);
  const bool compiling = contract->compiles_slowly() && !configurations_of(failing).empty();
  const auto hash_of = [](const Case& c) { return std::hash<std::string>()(compact_case_text(c)); };
  PassedSizes passed(failure.fault == Fault::crash || failure.fault == Fault::error ||
                     failure.fault == Fault::refusal);
  const auto is_allowed = [&](const Case& c) {
    return (!compiling || compiles.allows(result.smallest, c)) && !passed.has(c);
  };
  const auto still_fails = [&](const Case& candidate, const rc::Seq<rc::Shrinkable<Case>>& rest) {
    if (!is_allowed(candidate) || !tried.insert(hash_of(candidate)).second) return false;
    if (effort > kEffort) throw OutOfEffort{};
    const auto upcoming = [&](std::size_t most) {
      std::vector<Case> cases;
      for (rc::Seq<rc::Shrinkable<Case>> later = rest; cases.size() < most;) {
        const auto next = later.next();
        if (!next) break;
        Case c = next->value();
        if (is_allowed(c) && !tried.contains(hash_of(c)) && std::ranges::count(cases, c) == 0)
          cases.push_back(std::move(c));
      }
      return cases;
    };
    if (look_ahead) look_ahead(candidate, upcoming);
    const Outcome outcome = run(candidate);
    effort += effort_of(candidate, outcome, costs);
    ++result.runs;
    // The first mismatch may be in a log-sum-exp or a state, although the fault does not need one.
    const bool is_in_side_output = EnumSet{Fault::wrong_lse, Fault::wrong_state}.has(result.failure.fault);
    const bool fails = outcome.shows(result.failure.fault) ||
                       (is_in_side_output && outcome.failed_with(Fault::wrong_output));
    if (compiling) compiles.record(result.smallest, candidate, fails);
    if (!fails) {
      passed.add(result.smallest, candidate);
      return false;
    }
    result.smallest = candidate;
    result.failure = *outcome.failure;
    return true;
  };
  try {
    // joined() keeps only the calls. So it drops the accuracy test, which matters only if that test failed.
    Case start = failure.fault == Fault::inaccurate ? failing : joined({&failing, 1}).value_or(failing);
    const rc::Gen<Case> from_failing = case_gen([&](Choices&) { return start; }, contract);
    rc::Seq<rc::Shrinkable<Case>> candidates = from_failing(rc::Random()).shrinks();
    while (const auto candidate = candidates.next()) {
      if (still_fails(candidate->value(), candidates)) candidates = candidate->shrinks();
    }
  } catch (const OutOfEffort&) {
    result.finished = false;
  } catch (const Interrupted&) {
    result.finished = false;
  }
  return result;
}

}  // namespace attnfuzz
