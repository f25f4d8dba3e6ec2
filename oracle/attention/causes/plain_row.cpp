#include "oracle/attention/causes/plain_row.hpp"

#include <algorithm>
#include <cmath>

#include "oracle/attention/cpu/key_cache.hpp"

namespace attnfuzz::oracle {
namespace {

constexpr std::size_t kTermsAtOnce = 32;

void add_plain_scores(const RowUnderTest& row, const Roundings& round, PlainRow& plain) {
  const RowRule& rule = row.rule;
  std::vector<float> stored(row.semantics.heads.qk_size);
  read_vector(row.request.q, row.id.row, row.id.head, stored);
  std::vector<double> q(stored.size());
  std::ranges::transform(stored, q.begin(), [&](float element) { return round.q(element * round.q_factor); });
  const double k_factor = round.k_factor * (round.descales_first ? rule.descale.k : 1);
  std::vector<double> terms(q.size());
  const double cap = row.semantics.options.softcap;
  for (std::int64_t key = rule.keys.begin; key < rule.keys.end; ++key) {
    read_vector(row.request.k, key, rule.kv_head, stored);
    for (std::size_t c = 0; c < q.size(); ++c) terms[c] = q[c] * round.k(stored[c] * k_factor);
    plain.dots.push_back(round.dot(round.over_columns(terms)));
    double score =
        round.score(plain.dots.back() * rule.scale * round.scale_error / (round.q_factor * k_factor));
    if (cap > 0) score = round.score(cap * round.score(std::tanh(round.score(score / cap))));
    score = round.score(score * rule.temperature);
    score = round.score(score - rule.slope * static_cast<double>(std::abs(rule.alibi_position - key)));
    if (rule.bias_gain != 0)
      score = round.score(score + row.request.bias.at(row.id.row, rule.bias_head, key));
    plain.scores.push_back(score);
  }
}

}  // namespace

PlainRow plain_row(const RowUnderTest& row, const Roundings& roundings) {
  const RowRule& rule = row.rule;
  PlainRow plain{.out = std::vector<double>(row.semantics.heads.v_size)};
  add_plain_scores(row, roundings, plain);
  const double top = std::max(plain.scores.empty() ? -kInfinity : std::ranges::max(plain.scores), rule.sink);
  if (top == -kInfinity) return plain;
  plain.denominator = std::exp(rule.sink - top);
  const double before = roundings.descales_first ? rule.descale.v : 1;
  std::vector<float> v(plain.out.size());
  // Each column has its total so far, and then the terms that are yet to be added to it.
  std::vector<std::vector<double>> terms(v.size(), {0.0});
  for (std::int64_t key = rule.keys.begin; const double score : plain.scores) {
    read_vector(row.request.v, key++, rule.kv_head, v);
    if (score == -kInfinity) continue;
    const double weight = std::exp(score - top);
    plain.denominator += roundings.sums_rounded_weights ? roundings.weight(weight) : weight;
    const double rounded = roundings.weight(weight) * rule.descale.v / before;
    for (std::size_t c = 0; c < v.size(); ++c) {
      terms[c].push_back(rounded * roundings.v(v[c] * before));
      if (terms[c].size() > kTermsAtOnce) terms[c] = {roundings.over_keys(terms[c])};
      plain.largest_v = std::max<double>(plain.largest_v, std::abs(v[c] * rule.descale.v));
    }
  }
  plain.lse = top + std::log(plain.denominator);
  for (std::size_t c = 0; c < v.size(); ++c) plain.out[c] = roundings.over_keys(terms[c]) / plain.denominator;
  return plain;
}

}  // namespace attnfuzz::oracle
