#include "oracle/attention/key_statistics.hpp"

#include <mutex>
#include <numbers>

#include "oracle/attention/bound/score_bound.hpp"
#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/evaluate.hpp"

namespace attnfuzz::oracle {
namespace {

/// A kernel may keep its maximum in base 2, or without the scale, and convert it at the end.
constexpr double kConversionRoundings = 4;

/// A kernel's maximum is at least the top key's lowest score, and at most any key's highest.
Element largest_score(const Semantics& semantics, const RequestInputs& request, const RowId& id) {
  const RowRule rule = rule_of(semantics, request, id);
  if (rule.keys.empty()) return {-kInfinity, 0};
  std::vector<float> q(semantics.heads.qk_size);
  std::vector<float> k(q.size());
  read_vector(request.q, id.row, id.head, q);
  const ScoreBound bound(setting_of(semantics, request),
                         {magnitudes_of(q, request.q.dtype), rule.scale, rule.temperature, 0, rule.descale});
  const double cap = semantics.options.softcap;
  double exact = -kInfinity;
  double low = -kInfinity;
  double high = -kInfinity;
  for (std::int64_t key = rule.keys.begin; key < rule.keys.end; ++key) {
    read_vector(request.k, key, rule.kv_head, k);
    double dot = 0;
    double abs_dot = 0;
    for (std::size_t c = 0; c < q.size(); ++c) {
      dot += double{q[c]} * k[c];
      abs_dot += std::abs(double{q[c]} * k[c]);
    }
    const double capped = cap > 0 ? cap * std::tanh(rule.scale * dot / cap) : rule.scale * dot;
    const double error = bound.error(dot, abs_dot, capped, magnitudes_of(k, request.k.dtype));
    if (!(error < kInfinity)) return {0, kInfinity, false};
    const double score = capped * rule.temperature;
    exact = std::max(exact, score);
    low = std::max(low, score - error);
    high = std::max(high, score + error);
  }
  const double unit = semantics.conventions.lse_base == LseBase::two ? std::numbers::log2e : 1;
  const double error =
      std::max(high - exact, exact - low) + kConversionRoundings * kEpsilon * std::abs(exact) + kFp32Flush;
  return {exact * unit, error * unit, error < std::numbers::ln2};
}

}  // namespace

Verdict judge_key_statistics(Problem problem, std::span<const KeyStatistics> given, const Method& method) {
  problem.semantics.options.sinks.clear();
  Verdict verdict;
  std::mutex counting;
  const auto count = [&](Output output, const TensorView& tensor, const RowId& id, const Element& exact) {
    const double got = tensor.at(id.row, id.head, 0);
    const std::scoped_lock lock(counting);
    if (count_lse_in(verdict.tally, exact, got)) return;
    const auto& first = verdict.mismatch;
    if (!first || id < RowId{first->request, first->row, first->head})
      verdict.mismatch = {output, id.request, id.row, id.head, 0, got, exact.value, exact.bound};
  };
  evaluate(problem, {Precision::cpu, method.threads}, [&](std::span<const RowAnswer> answers) {
    for (const RowAnswer& answer : answers) {
      const auto& [lse, max_logits] = given[answer.id.request];
      if (lse.data != nullptr) count(Output::lse, lse, answer.id, answer.lse);
      if (max_logits.data == nullptr) continue;
      count(Output::max_logits, max_logits, answer.id,
            largest_score(problem.semantics, problem.requests[answer.id.request], answer.id));
    }
  });
  return verdict;
}

}  // namespace attnfuzz::oracle
