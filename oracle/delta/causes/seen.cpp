#include "oracle/delta/causes/seen.hpp"

#include "support/stable_sort.hpp"

namespace attnfuzz::oracle::linear {
namespace {

/// In steps of a state's element, for each call.
constexpr std::int64_t kExplainingBudget = 1 << 25;

/// This saves computing the bound for a hypothesis that is far off.
bool is_roughly(const Matrix& exact, const Matrix& got) {
  double error = 0;
  double size = 0x1p-20 * static_cast<double>(exact.all().size());
  for (std::size_t i = 0; i < exact.all().size(); ++i) {
    error += std::abs(got.all()[i] - exact.all()[i]);
    size += std::abs(exact.all()[i]);
  }
  return error <= size / 4;
}

}  // namespace

SeenCall::SeenCall(const Problem& of, const std::optional<Mismatch>& known) : problem(of) {
  std::vector<HeadId> ids = heads_to_judge(problem, kExplainingBudget);
  if (known) {
    const auto sequence = std::ranges::find(problem.sequences, known->request, &Sequence::request);
    const HeadId id{static_cast<std::size_t>(sequence - problem.sequences.begin()), known->head};
    if (std::ranges::count(ids, id) == 0) ids.insert(ids.begin(), id);
  }
  for (const HeadId id : ids) {
    const Sequence& sequence = problem.sequences[id.sequence];
    const Head head = read_head(problem, sequence, id.head);
    Results got = read_results(problem, sequence, id.head);
    Compared compared = compare(problem, sequence, head, follow(head), got);
    heads.push_back({id, std::move(got), std::move(compared)});
  }
  // Most hypotheses fail on the first wrong head.
  stable_sort_by(heads, [](const SeenHead& seen) { return !seen.is_wrong(); });
}

bool fits(const Mistake& mistake, const Problem& problem, const SeenHead& seen) {
  const std::optional<Reading> reading = mistake.read(problem, seen.id);
  if (!reading) return false;
  const Results& got = reading->got ? *reading->got : seen.got;
  if (!is_roughly(reading->results.out, got.out) ||
      !std::ranges::equal(reading->results.states, got.states, is_roughly))
    return false;
  const Compared found =
      compare(problem, problem.sequences[seen.id.sequence], reading->head, reading->results, got);
  return !found.mismatch && found.tally.judged >= found.tally.not_judged;
}

bool fits(const Mistake& mistake, SeenCalls calls) {
  return std::ranges::all_of(calls, [&](const SeenCall& call) {
    return std::ranges::all_of(call.heads,
                               [&](const SeenHead& seen) { return fits(mistake, call.problem, seen); });
  });
}

bool passes_with(SeenCalls calls, const std::function<void(Problem&)>& widen) {
  for (const SeenCall& call : calls) {
    Problem wider = call.problem;
    widen(wider);
    for (const SeenHead& seen : call.heads) {
      if (!seen.is_wrong()) break;
      const Sequence& sequence = wider.sequences[seen.id.sequence];
      const Head head = read_head(wider, sequence, seen.id.head);
      if (compare(wider, sequence, head, follow(head), seen.got).mismatch) return false;
    }
  }
  return true;
}

double distance_from(const SeenCall& call, const SeenHead& seen, const Results& results, bool rounds) {
  double sum = 0;
  const auto add = [&](const Matrix& own, const Matrix& got, Dtype dtype) {
    for (std::size_t i = 0; i < own.all().size(); ++i) {
      const double value = rounds ? round_to(dtype, static_cast<float>(own.all()[i])) : own.all()[i];
      const double steps = (value - got.all()[i]) / unit_roundoff(dtype);
      sum += steps * steps;
    }
  };
  add(results.out, seen.got.out, call.problem.out.dtype);
  for (std::size_t n = 0; n < results.states.size(); ++n)
    add(results.states[n], seen.got.states[n], call.sequence_of(seen).snapshots[n].state.dtype);
  return sum;
}

bool reproduces(const SeenCall& call, const SeenHead& seen, const Results& modelled) {
  // The model computes in fp64, so a few of its roundings fall the other way.
  return 4 * distance_from(call, seen, modelled, true) <
         distance_from(call, seen, follow(call.inputs_of(seen)), true);
}

}  // namespace attnfuzz::oracle::linear
