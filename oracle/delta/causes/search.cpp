// Tries the known causes of a wrong call of the delta rule, from the most specific to the least.
#include <set>

#include "oracle/delta/causes/fitted.hpp"
#include "oracle/delta/causes/where.hpp"
#include "oracle/delta/judge.hpp"

namespace attnfuzz::oracle::linear {
namespace {

void find_mistakes(SeenCalls calls, Explanation& explanation) {
  std::set<std::string> found;
  for (const Mistake& mistake : mistakes_for(calls.front().problem)) {
    if (found.contains(mistake.text) || !fits(mistake, calls.first(1))) continue;
    const Cause cause{{{mistake.name}}, mistake.text};
    if (fits(mistake, calls.subspan(1))) {
      explanation.causes.push_back(cause);
      found.insert(mistake.text);
    } else if (!explanation.nearest) {
      explanation.nearest = cause;
      explanation.nearest->text += ". That fits this case, but not a larger one";
    }
  }
}

/// One token's slip must explain every wrong head of the failing call.
void find_slip(SeenCalls calls, Explanation& explanation) {
  const SeenCall& call = calls.front();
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

void find_chunked(SeenCalls calls, Explanation& explanation) {
  if (calls.front().problem.rounding.algorithm == delta::Algorithm::recurrent &&
      passes_with(calls, [](Problem& wider) { wider.rounding.algorithm = delta::Algorithm::chunked; })) {
    explanation.consistent_with.push_back(
        {{{"chunked"}},
         R"(the operands are rounded, as in a chunked kernel. If it is one, declare the "algorithm")"});
  }
}

}  // namespace

Explanation explain(std::span<const Problem> evidence, const std::optional<Mismatch>& known) {
  std::vector<SeenCall> calls;
  calls.reserve(evidence.size());
  for (const Problem& problem : evidence) calls.emplace_back(problem, calls.empty() ? known : std::nullopt);
  const SeenCall& failing = calls.front();
  if (failing.heads.empty() || !failing.heads.front().is_wrong()) return {};
  Explanation explanation{.where = where_wrong(failing), .by_head = map_of(failing)};
  for (const auto find : {find_mistakes, find_norm_epsilon, find_narrow_state, find_narrow_norm, find_chunked,
                          find_slip, find_unknown_start}) {
    find(calls, explanation);
    if (explanation.causes.empty() && explanation.consistent_with.empty()) continue;
    explanation.nearest.reset();
    break;
  }
  return explanation;
}

}  // namespace attnfuzz::oracle::linear
