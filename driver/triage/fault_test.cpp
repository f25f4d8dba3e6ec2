#include "driver/triage/fault_test.hpp"

#include <algorithm>
#include <cmath>

#include "driver/triage/finding.hpp"
#include "properties/operations.hpp"

namespace attnfuzz {
namespace {

/// Values fail reliably if they fail with this many other seeds. A pass is believed only after as many.
constexpr int kOtherSeeds = 6;
/// This many seeds tell how often a fault shows that depends on them. A pass may then be luck with this
/// probability.
constexpr int kSeedsForTheRate = 32;
constexpr double kFalsePasses = 0.01;

/// Even the smallest cases of one question are limited to this many.
constexpr double kMostRuns = 128;
constexpr std::int64_t kMostWork = std::int64_t{1} << 35;

/// Another order of a sum changes the rounded result only for some values.
bool depends_on_values(Fault fault) { return is_numerical(fault) || fault == Fault::bits_differ; }

}  // namespace

FaultTest::FaultTest(Worker& worker, const Finding& finding)
    : finding_(finding),
      scale_(scale_for(worker)),
      outside_(violation(worker.subject().contract, finding.smallest)) {
  if (!depends_on_values(finding.failure.fault)) return;
  double spent = 0;
  depends_on_luck_ = !fails_with_other_seeds(worker, finding.smallest, spent);
  const std::vector<Case> revealing = revealing_values_for(finding.smallest, finding.failure.call);
  for (std::size_t kind = 0; kind < revealing.size() && spent < 1; ++kind) {
    if (answer_to(worker, revealing[kind], spent) != Answer::fails) continue;
    const bool is_best =
        revealing_.empty() || (depends_on_luck_ && fails_with_other_seeds(worker, revealing[kind], spent));
    revealing_.insert(is_best ? revealing_.begin() : revealing_.end(), kind);
  }
  seeds_for_a_pass_ = depends_on_luck_ ? count_seeds_for_a_pass(worker, revealing) : kOtherSeeds;
}

/// Alternates between the case's own values and the most revealing ones.
Case FaultTest::with_seed(const Case& c, const std::vector<Case>& revealing, int step) const {
  return reseeded(revealing_.empty() || step % 2 == 0 ? c : revealing.at(revealing_.front()), step);
}

int FaultTest::count_seeds_for_a_pass(Worker& worker, const std::vector<Case>& revealing) const {
  int tried = 0;
  double failed = 0;
  for (double spent = 0; tried < kSeedsForTheRate && failed < kOtherSeeds && spent < 0.5;) {
    const Case c = with_seed(finding_.smallest, revealing, ++tried);
    failed += answer_to(worker, c, spent) == Answer::fails ? 1 : 0;
  }
  // The count is small, so it is lowered by one standard deviation.
  const double passing = 1 - std::max(failed - std::sqrt(failed), 0.5) / tried;
  return std::max(static_cast<int>(std::log(kFalsePasses) / std::log(passing)), kOtherSeeds);
}

bool FaultTest::fails_with_other_seeds(Worker& worker, const Case& c, double& spent) const {
  for (int step = 1; step <= kOtherSeeds && spent < 1; ++step) {
    if (answer_to(worker, reseeded(c, step), spent) != Answer::fails) return false;
  }
  return true;
}

bool FaultTest::is_rare() const { return seeds_for_a_pass_ > kOtherSeeds; }

std::int64_t FaultTest::most_work() const {
  return scale_.speed == Speed::slow ? scale_.rare.work : std::min(2 * scale_.rare.work, kMostWork);
}

bool FaultTest::can_run(const Worker& worker, const Case& c) const {
  if (!is_valid(c) || !worker.affords(c)) return false;
  const auto line = violation(worker.subject().contract, c);
  return !line || line == outside_;
}

FaultTest::Answer FaultTest::answer_to(Worker& worker, const Case& c, double& spent) const {
  const Subject& subject = worker.subject();
  const Outcome outcome = worker.run(c, kSearchPatience);
  spent += 1 / kMostRuns + static_cast<double>(work_of(c)) / static_cast<double>(most_work());
  // Each request costs a Python subject far more than its work says.
  spent += static_cast<double>(sizes_of(c).front().requests) / (1 << 16);
  if (outcome.ends_worker()) spent += scale_.speed == Speed::gpu ? 1 : subject.forks ? 0.5 : 0.05;

  const Fault fault = finding_.failure.fault;
  if (outcome.failure) return same_symptom(outcome.failure->fault, fault) ? Answer::fails : Answer::unknown;
  return outcome.skipped || (is_numerical(fault) && !outcome.unjudged.empty()) ? Answer::unknown
                                                                               : Answer::passes;
}

std::pair<FaultTest::Answer, Case> FaultTest::ask(Worker& worker, const Case& c, Care care,
                                                  double& spent) const {
  if (!can_run(worker, c)) return {Answer::unknown, c};
  Answer answer = answer_to(worker, c, spent);
  if (!depends_on_values(finding_.failure.fault) || answer == Answer::fails) return {answer, c};
  const std::vector<Case> revealing = revealing_values_for(c, finding_.failure.call);
  // If most seeds hide the fault, a quick pass would mean nothing.
  const bool is_thorough = care == Care::thorough || is_rare();
  std::vector<Case> others;
  for (const std::size_t kind : revealing_) {
    if (is_thorough || (depends_on_luck_ && others.empty())) others.push_back(revealing.at(kind));
  }
  for (int step = 1; is_thorough && step <= seeds_for_a_pass_; ++step)
    others.push_back(with_seed(c, revealing, step));
  const double before = spent;
  for (const Case& other : others) {
    if (spent - before > (is_rare() ? 0.75 : 0.25)) return {is_rare() ? Answer::unknown : answer, c};
    const Answer next = answer_to(worker, other, spent);
    if (next == Answer::fails) return {next, other};
    if (next == Answer::passes) answer = next;
  }
  return {answer, c};
}

}  // namespace attnfuzz
