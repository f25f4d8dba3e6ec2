#include "oracle/attention/cpu/row_softmax.hpp"

#include <functional>
#include <numeric>

#include "oracle/attention/cpu/key_cache.hpp"

namespace attnfuzz::oracle {
namespace {

/// Reduces an array in 16 independent chains, so that the processor can overlap them.
template <class Combine>
double fold(const double* first, const double* last, double start, Combine combine) {
  constexpr int kChains = 16;
  double result = start;
  if (last - first >= kChains) {
    std::array<double, kChains> parts;
    parts.fill(start);
    for (; last - first >= kChains; first += kChains) {
#pragma GCC unroll 1
      for (int lane = 0; lane < kChains; ++lane) parts[lane] = combine(parts[lane], first[lane]);
    }
    result = std::accumulate(parts.begin(), parts.end(), start, combine);
  }
  return std::accumulate(first, last, result, combine);
}

double distance(const RowRule& rule, std::int64_t n) {
  const auto back = static_cast<double>(rule.alibi_position - rule.keys.begin - n);
  return rule.alibi_signed ? back : std::abs(back);
}

/// The arguments are passed by value or as __restrict, so that the compiler can vectorise the loop.
void score_without_cap(const ScoreBound bound, const RowRule rule, double* __restrict values,
                       double* __restrict sizes, const Magnitudes* k) {
  const auto first = static_cast<double>(rule.alibi_position - rule.keys.begin);
  const double behind = rule.alibi_signed ? 1 : -1;
  const auto count = static_cast<int>(rule.keys.size());
  for (int n = 0; n < count; ++n) {
    const Magnitudes key = k[n];
    const double score = rule.scale * values[n];
    const double back = first - n;
    sizes[n] = bound.uncapped_error(values[n], sizes[n], score, key);
    values[n] = score * rule.temperature - rule.slope * std::max(back, behind * back);
  }
}

}  // namespace

void RowSoftmax::score(const Semantics& semantics, const RequestInputs& request, std::int64_t row,
                       const RowRule& rule, const Magnitudes& q, const KeyArrays& keys) {
  const ScoreBound bound(setting_of(semantics, request),
                         {q, rule.scale, rule.temperature, rule.slope, rule.descale});
  score(bound, semantics, request, row, rule, keys);
}

void RowSoftmax::score(const ScoreBound& bound, const Semantics& semantics, const RequestInputs& request,
                       std::int64_t row, const RowRule& rule, const KeyArrays& keys) {
  const std::int64_t count = rule.keys.size();
  const double cap = semantics.options.softcap;
  if (rule.slope_before_cap != 0 && rule.scale != 0) {
    for (std::int64_t n = 0; n < count; ++n) {
      const double alibi = rule.slope_before_cap * distance(rule, n) / rule.scale;
      keys.values[n] -= alibi;
      keys.sizes[n] += std::abs(alibi);
    }
  }
  if (cap > 0) {
    for (std::int64_t n = 0; n < count; ++n) {
      const double dot = keys.values[n];
      const double capped = cap * std::tanh(rule.scale * dot / cap);
      keys.sizes[n] = bound.error(dot, keys.sizes[n], capped, keys.k[n]);
      keys.values[n] = capped * rule.temperature - rule.slope * distance(rule, n);
    }
  } else {
    vectorised([&] { score_without_cap(bound, rule, keys.values, keys.sizes, keys.k); });
  }
  if (rule.bias_gain == 0 || count == 0) return;

  bias_.resize(count);
  TensorView from_first = request.bias;
  from_first.data = request.bias.address(0, 0, rule.keys.begin);
  read_vector(from_first, row, rule.bias_head, bias_);
  for (std::int64_t n = 0; n < count; ++n) {
    const bool hidden = (bias_[n] == -kInfinity) != rule.bias_inverted;
    const double bias = rule.bias_inverted ? 0 : bias_[n] * rule.bias_gain;
    keys.sizes[n] = hidden ? kHiddenKey : keys.sizes[n] + bound.bias_error(keys.values[n], bias);
    keys.values[n] = hidden ? -kInfinity : keys.values[n] + bias;
  }
}

WeighedRow RowSoftmax::weigh(const Semantics& semantics, const RequestInputs& request, const RowRule& rule,
                             const KeyArrays& keys) {
  std::int64_t begin = 0;
  std::int64_t end = rule.keys.size();
  for (; begin < end && keys.sizes[begin] == kHiddenKey; ++begin) keys.values[begin] = keys.sizes[begin] = 0;
  for (; begin < end && keys.sizes[end - 1] == kHiddenKey; --end)
    keys.values[end - 1] = keys.sizes[end - 1] = 0;

  Softmax softmax{end - begin, rule.sink, 0};
  vectorised([&] {
    softmax.max = fold(keys.values + begin, keys.values + end, rule.sink,
                       [](double a, double b) { return std::max(a, b); });
  });
  terms_.resize(std::max<std::size_t>(end, terms_.size()));
  const std::span terms = std::span(terms_).subspan(begin, end - begin);
  exponentiate(keys.values + begin, softmax.max, terms);
  const double sink_term = std::exp(rule.sink - softmax.max);
  double sum = sink_term;
  vectorised([&] {
    sum += fold(terms.data(), terms.data() + terms.size(), 0, std::plus{});
    const double share = 1 / sum;
    for (double& term : terms) term *= share;
  });
  softmax.log_sum = std::log(sum);
  RowBound bound(setting_of(semantics, request), rule.slope, rule.descale.v, softmax);
  bound.add_sink(sink_term * (1 / sum), rule.sink);
  for (std::int64_t first = begin; first < end; first += RowBound::kRun) {
    bool done = false;
    if (first + RowBound::kRun <= end) {
      vectorised([&] {
        done =
            bound.add_ordinary_run(&terms_[first], keys.values + first, keys.sizes + first, keys.v + first);
      });
    }
    for (std::int64_t n = first; !done && n < std::min(first + RowBound::kRun, end); ++n) {
      const double gap = softmax.max - keys.values[n];
      keys.values[n] = terms_[n];
      keys.sizes[n] =
          keys.sizes[n] == kHiddenKey ? 0 : bound.add_key(terms_[n], gap, keys.sizes[n], keys.v[n]);
    }
  }
  return weighed_row(semantics.conventions, rule, softmax, bound);
}

}  // namespace attnfuzz::oracle
