#include "properties/shrink.hpp"

#include <rapidcheck/seq/Transform.h>
#include <rapidcheck/shrinkable/Operations.h>

#include <set>
#include <unordered_set>

#include "harness/worker/interrupt.hpp"
#include "problem/attention/configuration.hpp"
#include "problem/attention/shapes.hpp"
#include "problem/case_file.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz {
namespace {

constexpr std::int64_t kEffort = 6000;

/// Roughly in milliseconds on a GPU, where a new process is dear.
std::int64_t effort_of(const Case& c, const Outcome& outcome, const ShrinkCosts& costs) {
  const int restart = outcome.failed_with(Fault::hang) ? 100 : outcome.ends_worker() ? 50 : 0;
  const Extents extents = extents_of(c.calls);
  const std::int64_t work = costs.on_cpu ? std::min<std::int64_t>(work_of(c) >> 19, 60)
                                         : std::min<std::int64_t>(work_of(c) >> 25, 20);
  return 1 + costs.per_run + restart + work + (extents.batch >> 9) +
         (c.split ? std::ssize(c.split->requests) >> 6 : 0);
}

struct OutOfEffort {};

/// For a subject that compiles, each new configuration costs seconds. So a change to it that once made the
/// failure go is not tried again, and there is a limit to them all.
class CompileBudget {
 public:
  explicit CompileBudget(const Case& start) { admit(start); }

  bool allows(const Case& from, const Case& to) const {
    const bool known = std::all_of(to.calls.begin(), to.calls.end(), [&](const Call& call) {
      return compiled_.contains(configuration_of(call));
    });
    return known || (compiled_.size() < kMost && !in_vain_.contains(change(from, to)));
  }

  void record(const Case& from, const Case& to, bool still_fails) {
    admit(to);
    if (!still_fails) in_vain_.insert(change(from, to));
  }

 private:
  static constexpr std::size_t kMost = 48;

  void admit(const Case& c) {
    for (const Call& call : c.calls) compiled_.insert(configuration_of(call));
  }

  /// The new numbers of the last call, with a mark for those that stay.
  static Configuration change(const Case& from, const Case& to) {
    const Configuration before = configuration_of(from.calls.back());
    Configuration after = configuration_of(to.calls.back());
    for (std::size_t i = 0; i < after.size(); ++i) after[i] = after[i] == before[i] ? INT64_MIN : after[i];
    return after;
  }

  std::set<Configuration> compiled_;
  std::set<Configuration> in_vain_;
};

}  // namespace

Shrunk shrink(const Case& failing, const Failure& failure, const Contract& contract,
              const std::function<Outcome(const Case&)>& run, const ShrinkCosts& costs) {
  Shrunk result{failing, failure};
  std::int64_t effort = 0;
  // Besides saving runs, this keeps edits that undo each other from going round in circles.
  std::unordered_set<std::size_t> tried{std::hash<std::string>()(case_text(failing))};
  CompileBudget compiles(failing);
  const bool compiling = contract.compiles() && !failing.split;
  const auto still_fails = [&](const Case& candidate) {
    if (compiling && !compiles.allows(result.smallest, candidate)) return false;
    if (!tried.insert(std::hash<std::string>()(case_text(candidate))).second) return false;
    if (effort > kEffort) throw OutOfEffort{};
    const Outcome outcome = run(candidate);
    effort += effort_of(candidate, outcome, costs);
    ++result.runs;
    const bool fails = outcome.shows(result.failure.fault);
    if (compiling) compiles.record(result.smallest, candidate, fails);
    if (!fails) return false;
    result.smallest = candidate;
    result.failure = *outcome.failure;
    return true;
  };
  try {
    Case start = failing;
    start.accuracy = failing.accuracy && failure.fault == Fault::inaccurate;
    const rc::Gen<Case> from_failing = case_gen([&](Choices&) { return start; }, contract);
    rc::shrinkable::findLocalMin(from_failing(rc::Random()), still_fails);
  } catch (const OutOfEffort&) {
    result.finished = false;
  } catch (const Interrupted&) {
    result.finished = false;
  }
  return result;
}

}  // namespace attnfuzz
