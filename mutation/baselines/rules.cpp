#include "mutation/baselines/rules.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/evaluate.hpp"

namespace attnfuzz::baselines {
namespace {

using Floats = std::vector<float>;

/// Emulates eager PyTorch attention in the input's type, where each operation accumulates in fp32 and rounds
/// its result. As in FlashAttention's tests, K is scaled before the product.
class Eager {
 public:
  Eager(const Semantics& semantics, std::span<const oracle::RequestInputs> requests)
      : semantics_(semantics), requests_(requests) {}

  Floats row(const oracle::RowId& id) {
    const oracle::RequestInputs& request = requests_[id.request];
    const oracle::RowRule rule = oracle::rule_of(semantics_, request, id);
    load(id.request, rule);
    const Floats weights = softmax(scores(request, id, rule), static_cast<float>(rule.sink));
    const std::int64_t size = semantics_.heads.v_size;
    Floats out(size);
    for (std::int64_t n = 0; n < std::ssize(weights); ++n) {
      const float* v = &v_[(rule.keys.begin + n) * size];
      for (std::int64_t c = 0; c < size; ++c) out[c] += weights[n] * v[c];
    }
    for (float& element : out) element = kept(element);
    return out;
  }

 private:
  float kept(double x) const { return round_to(semantics_.out_dtype, static_cast<float>(x)); }

  void load(std::int64_t index, const oracle::RowRule& rule) {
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

  Floats scores(const oracle::RequestInputs& request, const oracle::RowId& id,
                const oracle::RowRule& rule) const {
    Floats all(rule.keys.size());
    for (int c = 0; c < semantics_.heads.qk_size && !all.empty(); ++c) {
      const float q = request.q.at(id.row, id.head, c);
      const float* k = &k_[c * request.kv_len + rule.keys.begin];
      for (std::size_t n = 0; n < all.size(); ++n) all[n] += q * k[n];
    }
    const float cap = semantics_.options.softcap;
    std::int64_t key = rule.keys.begin;
    for (float& score : all) {
      score = kept(score);
      if (cap > 0) score = kept(cap * kept(std::tanh(kept(score / cap))));
      if (rule.temperature != 1) score = kept(score * rule.temperature);
      if (rule.slope != 0)
        score = kept(score - rule.slope * static_cast<double>(std::abs(rule.alibi_position - key)));
      ++key;
    }
    return all;
  }

  Floats softmax(Floats scores, float sink) const {
    float top = sink;
    for (const float score : scores) top = std::max(top, score);
    float sum = std::exp(sink - top);
    for (float& score : scores) sum += score = std::exp(score - top);
    for (float& score : scores) score = kept(score / sum);
    return scores;
  }

  const Semantics& semantics_;
  std::span<const oracle::RequestInputs> requests_;
  std::pair<std::int64_t, int> loaded_{-1, -1};
  Floats k_;  ///< [columns, keys]
  Floats v_;
};

bool is_close(const oracle::Element& exact, double got) {
  return got == exact.value ||
         (std::isfinite(exact.value) && exact.error(got) <= 2e-2 + 1e-2 * std::abs(exact.value));
}

/// Like torch.max(), this propagates NaN.
void raise_to(double& largest, double error) {
  if (std::isnan(error) || error > largest) largest = error;
}

}  // namespace

Rejections judge_by_tolerance(const ObservedCall& observed) {
  const auto requests = views_of(observed.call, observed.inputs);
  const auto results = views_of(observed.call, observed.outputs);
  Eager eager(observed.semantics, requests);
  bool out_close = true;
  bool lse_close = true;
  double own_error = 0;
  double eager_error = 0;
  oracle::evaluate(
      {observed.semantics, requests, observed.rows}, {}, [&](std::span<const oracle::RowAnswer> answers) {
        for (const auto& [id, out, lse, largest_weight] : answers) {
          const oracle::RequestOutputs& result = results[id.request];
          const Floats by_eager = eager.row(id);
          for (int c = 0; c < std::ssize(out); ++c) {
            const double got = result.out.at(id.row, id.head, c);
            out_close = out_close && is_close(out[c], got);
            raise_to(own_error, out[c].error(got));
            raise_to(eager_error, out[c].error(by_eager[c]));
          }
          lse_close =
              lse_close && (result.lse.data == nullptr || is_close(lse, result.lse.at(id.row, id.head, 0)));
        }
      });
  const double times = observed.call.slopes.empty() && !observed.call.has_request_slopes() ? 2 : 8;
  return {!(out_close && lse_close), !(own_error <= times * eager_error + 1e-5 && lse_close)};
}

}  // namespace attnfuzz::baselines
