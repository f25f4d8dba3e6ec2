// Says where a call of the delta rule is wrong, and which known mistake explains all of it.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "oracle/delta/judge.hpp"
#include "oracle/delta/mistakes.hpp"
#include "support/saturating.hpp"
#include "support/stable_sort.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle::linear {
namespace {

/// In steps of a state's element, for each call.
constexpr std::int64_t kExplainingBudget = 1 << 25;

struct SeenHead {
  HeadId id;
  Results got;
  Compared compared;

  bool is_wrong() const { return compared.mismatch.has_value(); }
  /// Returns the number of tokens if only a state is wrong.
  int first_wrong_token() const {
    const std::span ratios = compared.ratios.out.all();
    return static_cast<int>(std::ranges::find_if(ratios, [](double ratio) { return ratio > 1; }) -
                            ratios.begin());
  }
};

struct SeenCall {
  explicit SeenCall(const Problem& of, const std::optional<Mismatch>& known = {}) : problem(of) {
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

  const Problem& problem;
  std::vector<SeenHead> heads;
};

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

bool fits_call(const Mistake& mistake, const SeenCall& call) {
  return std::ranges::all_of(call.heads,
                             [&](const SeenHead& seen) { return fits(mistake, call.problem, seen); });
}

void find_mistakes(std::span<const SeenCall> calls, Explanation& explanation) {
  std::set<std::string> found;
  for (const Mistake& mistake : mistakes_for(calls.front().problem)) {
    if (found.contains(mistake.text) || !fits_call(mistake, calls.front())) continue;
    const Cause cause{{{mistake.name}}, mistake.text};
    if (std::ranges::all_of(calls.subspan(1),
                            [&](const SeenCall& call) { return fits_call(mistake, call); })) {
      explanation.causes.push_back(cause);
      found.insert(mistake.text);
    } else if (!explanation.nearest) {
      explanation.nearest = cause;
      explanation.nearest->text += ". That fits this case, but not a larger one";
    }
  }
}

/// One token's slip must explain every wrong head of the failing call.
void find_slip(const SeenCall& call, Explanation& explanation) {
  const SeenHead& first = call.heads.front();
  // With a single token, a lost write cannot be told from a head that was skipped.
  if (first.got.out.rows() < 2) return;
  for (const Mistake& slip : slips_for(call.problem, first.id, first.first_wrong_token())) {
    const auto is_explained = [&](const SeenHead& seen) {
      return !seen.is_wrong() || fits(slip, call.problem, seen);
    };
    if (std::ranges::all_of(call.heads, is_explained))
      return explanation.causes.push_back({{{slip.name}}, slip.text});
  }
}

/// Whether every head would pass under other rules of rounding. `widen` may also change the states' types.
bool passes_with(const SeenCall& call, const std::function<void(Problem&)>& widen) {
  Problem wider = call.problem;
  widen(wider);
  return std::ranges::all_of(call.heads, [&](const SeenHead& seen) {
    if (!seen.is_wrong()) return true;
    const Sequence& sequence = wider.sequences[seen.id.sequence];
    const Head head = read_head(wider, sequence, seen.id.head);
    return !compare(wider, sequence, head, follow(head), seen.got).mismatch;
  });
}

bool has_only_values_of(Dtype dtype, const SeenHead& seen) {
  const auto holds = [&](double value) { return round_to(dtype, static_cast<float>(value)) == value; };
  return !seen.got.states.empty() && std::ranges::all_of(seen.got.states, [&](const Matrix& state) {
    return std::ranges::all_of(state.all(), holds);
  });
}

void find_coarser_rounding(const SeenCall& call, Explanation& explanation) {
  const Problem& problem = call.problem;
  const auto add = [&](const char* name, std::string text) {
    explanation.consistent_with.push_back({{{name}}, std::move(text)});
  };
  const Dtype dtype = problem.q.dtype;
  const auto with_narrow_states = [&](Problem& wider) {
    wider.rounding.algorithm = delta::Algorithm::chunked;
    for (Sequence& sequence : wider.sequences) {
      for (Snapshot& snapshot : sequence.snapshots) snapshot.state.dtype = dtype;
    }
  };
  if (dtype != Dtype::fp32 && has_only_values_of(dtype, call.heads.front()) &&
      passes_with(call, with_narrow_states))
    return add("narrow_state",
               fmt::format("the state is rounded to {}, although it is stored in fp32", name_of(dtype)));
  if (problem.rule.l2norm && !problem.rounding.narrow_norm &&
      passes_with(call, [](Problem& wider) { wider.rounding.narrow_norm = true; })) {
    return add("narrow_norm",
               fmt::format(R"(Q and K are normalised in {}. If that is meant, declare "narrow_norm")",
                           name_of(dtype)));
  }
  if (problem.rounding.algorithm == delta::Algorithm::recurrent &&
      passes_with(call, [](Problem& wider) { wider.rounding.algorithm = delta::Algorithm::chunked; }))
    add("chunked",
        R"(the operands are rounded, as in a chunked kernel. If it is one, declare the "algorithm")");
}

bool has_non_finite(const Results& got) {
  const auto has = [](const Matrix& values) {
    return std::ranges::any_of(values.all(), [](double value) { return !std::isfinite(value); });
  };
  return has(got.out) || std::ranges::any_of(got.states, has);
}

/// The lowest sum of one channel's gates within a chunk of 64 tokens.
double lowest_summed_gate(const Head& head) {
  double lowest = 0;
  for (int c = 0; c < head.g.columns(); ++c) {
    double sum = 0;
    for (int t = 0; t < head.tokens(); ++t)
      lowest = std::min(lowest, sum = (t % 64 == 0 ? 0 : sum) + head.g[t][c]);
  }
  return lowest;
}

void add_non_finite(const SeenCall& call, std::vector<std::string>& where) {
  const auto first =
      std::ranges::find_if(call.heads, [](const SeenHead& seen) { return has_non_finite(seen.got); });
  if (first == call.heads.end()) return;
  where.emplace_back("some results are NaN or infinite, or were never written");
  const double lowest =
      lowest_summed_gate(read_head(call.problem, call.problem.sequences[first->id.sequence], first->id.head));
  if (lowest < -88) {
    where.push_back(fmt::format(
        "the gates there sum to {:.0f} within 64 tokens, and exp(-sum) overflows fp32 below -88.7", lowest));
  }
}

std::vector<std::string> where_wrong(const SeenCall& call) {
  std::set<std::int64_t> sequences;
  std::set<int> heads;
  int first_token = INT32_MAX;
  bool in_state = false;
  for (const SeenHead& seen : call.heads) {
    if (!seen.is_wrong()) continue;
    sequences.insert(call.problem.sequences[seen.id.sequence].request);
    heads.insert(seen.id.head);
    if (seen.first_wrong_token() < seen.got.out.rows())
      first_token = std::min(first_token, seen.first_wrong_token());
    for (const Matrix& ratios : seen.compared.ratios.states)
      in_state = in_state || std::ranges::max(ratios.all()) > 1;
  }
  const auto listed = [](const auto& all, const char* noun) {
    return all.size() > 6
               ? fmt::format("{} from {} to {}", counted(std::ssize(all), noun), *all.begin(), *all.rbegin())
               : fmt::format("{}{} {}", noun, all.size() > 1 ? "s" : "", fmt::join(all, ", "));
  };
  const bool has_states = !call.heads.front().got.states.empty();
  const std::string what = first_token == INT32_MAX
                               ? "the output is right, and only the state is wrong"
                               : fmt::format("the output is first wrong at token {}{}", first_token,
                                             !has_states ? ""
                                             : in_state  ? ", and the state is wrong too"
                                                         : ", and the state is right");
  std::vector where{fmt::format("{}, {}: {}", listed(sequences, "sequence"), listed(heads, "head"), what)};
  if (const std::int64_t all = std::ssize(call.problem.sequences) * call.problem.heads.v;
      std::ssize(call.heads) < all)
    where.push_back(
        fmt::format("that is from a sample of {} of the {} heads of all sequences", call.heads.size(), all));
  if (const std::span out = call.heads.front().got.out.all();
      first_token != INT32_MAX && std::ranges::count(out, 0) == std::ssize(out))
    where.emplace_back("the output of the first of them is all zeros");
  add_non_finite(call, where);
  return where;
}

/// Maps the output of the first wrong sequence, with a line for each head.
ErrorMap map_of(const SeenCall& call) {
  constexpr int kMostCells = 128;
  const std::size_t sequence = call.heads.front().id.sequence;
  const int tokens = call.problem.sequences[sequence].length;
  const auto has_wrong_output = [&](const SeenHead& seen) {
    return seen.id.sequence == sequence && seen.first_wrong_token() < tokens;
  };
  if (std::ranges::none_of(call.heads, has_wrong_output)) return {};
  const auto each = static_cast<int>(ceil_div(tokens, kMostCells));
  const auto span = [](int first, int end) {
    return end - first == 1 ? fmt::format("token {}", first) : fmt::format("tokens {} to {}", first, end - 1);
  };
  ErrorMap map{.across = span(0, tokens)};
  for (int first = 0; first < tokens; first += each)
    map.cells.push_back(span(first, std::min(first + each, tokens)));
  for (int head = 0; head < call.problem.heads.v; ++head) {
    const auto seen = std::ranges::find(call.heads, HeadId{sequence, head}, &SeenHead::id);
    if (seen == call.heads.end()) continue;
    map.lines.push_back(fmt::format("head {}", head));
    for (int first = 0; first < tokens; first += each) {
      const std::span ratios = seen->compared.ratios.out.all().subspan(first, std::min(each, tokens - first));
      map.ratios.push_back(static_cast<float>(std::min(std::ranges::max(ratios), 1e30)));
    }
  }
  return map;
}

}  // namespace

Explanation explain(std::span<const Problem> evidence, const std::optional<Mismatch>& known) {
  std::vector<SeenCall> calls;
  calls.reserve(evidence.size());
  for (const Problem& problem : evidence) calls.emplace_back(problem, calls.empty() ? known : std::nullopt);
  const SeenCall& failing = calls.front();
  if (failing.heads.empty() || !failing.heads.front().is_wrong()) return {};
  Explanation explanation{.where = where_wrong(failing), .by_head = map_of(failing)};
  find_mistakes(calls, explanation);
  if (explanation.causes.empty()) find_coarser_rounding(failing, explanation);
  if (explanation.causes.empty() && explanation.consistent_with.empty()) find_slip(failing, explanation);
  if (!explanation.causes.empty() || !explanation.consistent_with.empty()) explanation.nearest.reset();
  return explanation;
}

}  // namespace attnfuzz::oracle::linear
