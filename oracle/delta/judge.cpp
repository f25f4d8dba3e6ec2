#include "oracle/delta/judge.hpp"

#include <fmt/format.h>

#include <atomic>

#include "oracle/delta/compare.hpp"
#include "oracle/parallel.hpp"
#include "support/error.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle::linear {
namespace {

/// Multiprecision confirms a mismatch only if its column takes at most this many steps, which is about a
/// second.
constexpr std::int64_t kMostConfirmedSteps = 1 << 20;
/// An exponential costs as much as this many steps.
constexpr std::int64_t kStepsPerExponential = 64;

std::int64_t budget_for(const Method& method) {
  return std::int64_t{1} << (method.precision == Precision::exact ? 22 : method.is_hurried ? 25 : 27);
}

const Matrix& part_of(const Results& results, const Compared& found) {
  return found.mismatch->output == Output::out ? results.out : results.states.at(found.snapshot);
}

/// The two oracles share no code, so a disagreement is a fault of attnfuzz, and must not blame the subject.
void confirm(const Problem& problem, HeadId id, const Compared& found) {
  const Sequence& sequence = problem.sequences[id.sequence];
  const std::int64_t exponentials =
      std::int64_t{problem.rule.gate_size(problem.heads)} * (problem.rule.gate == delta::Gate::log ? 1 : 4);
  if (sequence.length * (problem.heads.k_size + kStepsPerExponential * exponentials) > kMostConfirmedSteps)
    return;
  const Mismatch& mismatch = *found.mismatch;
  const double exact = part_of(follow_exactly(problem, sequence, id.head, mismatch.column, 1),
                               found)[static_cast<int>(mismatch.row)][0];
  if (std::abs(exact - mismatch.exact) > 1e-3 * (mismatch.excess ? mismatch.excess->limit : mismatch.bound))
    throw Error(fmt::format("the fp64 oracle gave {} where the exact one gives {}; please report this",
                            mismatch.exact, exact));
}

Judgement judge_head(const Problem& problem, HeadId id, const Method& method, Compared& found) {
  const Sequence& sequence = problem.sequences[id.sequence];
  const Head head = read_head(problem, sequence, id.head);
  const Results exact = method.precision == Precision::exact
                            ? follow_exactly(problem, sequence, id.head, 0, problem.heads.v_size)
                            : follow(head);
  found = compare(problem, sequence, head, exact, read_results(problem, sequence, id.head));
  found.ratios = {};
  Judgement judgement{found.tally, found.mismatch};
  if (!judgement.mismatch) return judgement;
  judgement.mismatch->request = sequence.request;
  judgement.mismatch->head = id.head;
  if (found.mismatch->output == Output::state) judgement.snapshot = sequence.snapshots.at(found.snapshot);
  const double* row = part_of(exact, found)[static_cast<int>(found.mismatch->row)];
  judgement.exact_row.assign(row, row + problem.heads.v_size);
  return judgement;
}

std::optional<Judgement> judge_heads(const Problem& problem, const Method& method, bool is_whole,
                                     bool gives_up) {
  const std::vector<HeadId> ids = heads_to_judge(problem, is_whole ? INT64_MAX : budget_for(method));
  std::vector<Judgement> judgements(ids.size());
  std::vector<Compared> compared(ids.size());
  std::atomic<bool> has_given_up = false;
  parallel_for(std::ssize(ids), method.threads, [&](int, std::int64_t n) {
    if (has_given_up) return;
    judgements[n] = judge_head(problem, ids[n], method, compared[n]);
    if (gives_up && judgements[n].mismatch) has_given_up = true;
  });
  if (has_given_up) return std::nullopt;

  // An element outside its bound is stronger evidence than a row that fails the statistical test.
  const auto rank = [](const Judgement& one) { return !one.mismatch ? 2 : one.mismatch->excess ? 1 : 0; };
  const auto first = std::ranges::min_element(judgements, {}, rank);
  Judgement all = first != judgements.end() ? *first : Judgement{};
  all.tally = {};
  for (const Compared& one : compared) {
    all.tally += one.tally;
    all.worst_deviation = std::max(all.worst_deviation, one.worst_deviation);
  }
  all.is_sampled = ids.size() < problem.sequences.size() * problem.heads.v;
  if (const auto n = first - judgements.begin();
      all.mismatch && method.confirms && method.precision != Precision::exact)
    confirm(problem, ids[n], compared[n]);
  return all;
}

}  // namespace

Judgement judge(const Problem& problem, const Method& method, bool is_whole) {
  return judge_heads(problem, method, is_whole, false).value();
}

std::optional<Judgement> judge_if_right(const Problem& problem, const Method& method, bool is_whole) {
  return judge_heads(problem, method, is_whole, true);
}

std::string describe_mismatch(const Problem& problem, const Judgement& judgement, bool is_unwritten) {
  const Mismatch& mismatch = *judgement.mismatch;
  const Snapshot& snapshot = judgement.snapshot;
  const std::string sequence = fmt::format("sequence {}", mismatch.request);
  if (mismatch.output == Output::out) return sequence + ", " + describe(mismatch, "token", is_unwritten);
  return fmt::format("the state of {} after {}{}, {}", sequence, counted(snapshot.after, "token"),
                     problem.is_pooled ? fmt::format(" (slot {})", snapshot.index) : "",
                     describe(mismatch, "row", is_unwritten));
}

}  // namespace attnfuzz::oracle::linear
