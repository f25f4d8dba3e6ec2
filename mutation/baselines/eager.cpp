#include "mutation/baselines/eager.hpp"

#include <algorithm>
#include <cmath>

namespace attnfuzz::baselines {

Eager::Softmax Eager::softmax(const oracle::RowId& id) {
  Softmax row{oracle::rule_of(semantics_, requests_[id.request], id)};
  load(id.request, row.rule);
  row.weights = scores(id, row.rule, row.tanh);
  const auto sink = static_cast<float>(row.rule.sink);
  float top = sink;
  for (const float score : row.weights) top = std::max(top, score);
  float sum = std::exp(sink - top);
  for (float& score : row.weights) sum += score = std::exp(score - top);
  for (float& score : row.weights) score = kept(score / sum);
  if (std::isfinite(sink)) row.sink_weight = kept(std::exp(sink - top) / sum);
  return row;
}

Floats Eager::output(const oracle::RowId& id) {
  const Softmax row = softmax(id);
  const std::int64_t size = semantics_.heads.v_size;
  Floats out(size);
  for (std::int64_t n = 0; n < std::ssize(row.weights); ++n) {
    const float* v = v_of(row.rule.keys.begin + n);
    for (std::int64_t c = 0; c < size; ++c) out[c] += row.weights[n] * v[c];
  }
  for (float& element : out) element = kept(element);
  return out;
}

void Eager::load(std::int64_t index, const oracle::RowRule& rule) {
  if (loaded_ == std::pair(index, rule.kv_head)) return;
  loaded_ = {index, rule.kv_head};
  const oracle::RequestInputs& request = requests_[index];
  k_.clear();
  v_.clear();
  for (int c = 0; c < semantics_.heads.qk_size; ++c) {
    for (std::int64_t key = 0; key < request.kv_len; ++key)
      k_.push_back(kept(request.k.at(key, rule.kv_head, c) * rule.scale));
  }
  for (std::int64_t key = 0; key < request.kv_len; ++key) {
    for (int c = 0; c < semantics_.heads.v_size; ++c) v_.push_back(request.v.at(key, rule.kv_head, c));
  }
}

Floats Eager::scores(const oracle::RowId& id, const oracle::RowRule& rule, Floats& tanh) const {
  Floats all(rule.keys.size());
  for (int c = 0; c < semantics_.heads.qk_size && !all.empty(); ++c) {
    const float q = requests_[id.request].q.at(id.row, id.head, c);
    const float* k = column_of_k(c) + rule.keys.begin;
    for (std::size_t n = 0; n < all.size(); ++n) all[n] += q * k[n];
  }
  const float cap = semantics_.options.softcap;
  std::int64_t key = rule.keys.begin;
  for (float& score : all) {
    score = kept(score);
    if (cap > 0) score = kept(cap * tanh.emplace_back(kept(std::tanh(kept(score / cap)))));
    if (rule.temperature != 1) score = kept(score * rule.temperature);
    if (rule.slope != 0)
      score = kept(score - rule.slope * static_cast<double>(std::abs(rule.alibi_position - key)));
    ++key;
  }
  return all;
}

}  // namespace attnfuzz::baselines
