#include "oracle/backward/judge.hpp"

#include "oracle/backward/exact.hpp"

namespace attnfuzz::oracle::backward {
namespace {

/// Multiprecision confirms a mismatch only in a head of at most this many multiply-adds.
constexpr std::int64_t kConfirmingBudget = std::int64_t{1} << 20;

Verdict compare(const Problem& problem, const Gradients& gradients, const Results& results) {
  Verdict verdict;
  UnjudgedRequest all;
  bool has_evidence = false;
  for (const auto& [name, got] : results) {
    const Output output = name;
    Tally tally;
    std::int64_t nonzero_judged = 0;
    for_each_element(gradients[output], got,
                     [&](auto token, int head, auto column, const Element& exact, float value) {
                       all.unbounded += exact.bound == kInfinity ? 1 : 0;
                       nonzero_judged += exact.judged && exact.value != 0 ? 1 : 0;
                       if (count_in(tally, exact, value) || verdict.mismatch) return;
                       const auto [request, row] = locate(problem, output, token);
                       verdict.mismatch = {output, request,     row,        head, static_cast<int>(column),
                                           value,  exact.value, exact.bound};
                     });
    verdict.tally += tally;
    // With one key in a row, dQ and dK are zero but for rounding. So one judged gradient is evidence enough.
    has_evidence = has_evidence || (tally.judged > tally.not_judged && nonzero_judged > 0);
  }
  all.not_judged = verdict.tally.not_judged;
  all.elements = verdict.tally.judged + all.not_judged;
  if (2 * all.unbounded > all.elements || (!has_evidence && 2 * all.not_judged > all.elements))
    verdict.unjudged = all;
  return verdict;
}

}  // namespace

std::pair<std::int64_t, std::int64_t> locate(const Problem& problem, Output output, std::int64_t token) {
  if (output == Output::dsinks) return {0, 0};
  std::int64_t request = 0;
  for (const RequestInputs& inputs : problem.requests) {
    const std::int64_t length = is_of_keys(output)                               ? inputs.kv_len
                                : output == Output::dmask && problem.dmask->rows ? 1
                                                                                 : inputs.q_len;
    if (token < length) break;
    token -= length;
    ++request;
  }
  return {request, token};
}

Verdict judge(const Problem& problem, Gradients& gradients, const Results& results, const Method& method) {
  const Verdict verdict = compare(problem, gradients, results);
  if (!verdict.mismatch || !method.confirms || method.precision == Precision::exact) return verdict;
  const Mismatch& wrong = *verdict.mismatch;
  if (wrong.output == Output::dsinks || wrong.output == Output::dmask) {
    make_exact(problem, gradients, kConfirmingBudget);
  } else {
    const int kv_head = is_of_keys(wrong.output) ? wrong.head : wrong.head / problem.semantics.heads.group();
    for_each_head(problem, [&](const HeadPlace& place) {
      if (place.request == wrong.request && place.kv_head == kv_head)
        make_exact(problem, place, gradients, kConfirmingBudget);
    });
  }
  return compare(problem, gradients, results);
}

}  // namespace attnfuzz::oracle::backward
