// The definition in docs/reference/semantics.md, step by step. It shares only the bound's formula with the
// fp64 oracle.
#include "oracle/attention/exact.hpp"

#include <boost/multiprecision/cpp_bin_float.hpp>

#include "oracle/attention/bound/row_bound.hpp"
#include "oracle/attention/bound/score_bound.hpp"

namespace attnfuzz::oracle {
namespace {

using Real = boost::multiprecision::cpp_bin_float_50;

struct Key {
  std::int64_t index = 0;
  Real score;
  double score_error = 0;
};

double rounded(const Real& x) { return x.convert_to<double>(); }

/// Converts without rounding, as Real(x) does, but faster.
Real exactly(double x) {
  if (!std::isfinite(x)) return x;
  int exponent = 0;
  const auto digits = static_cast<std::int64_t>(std::frexp(x, &exponent) * 0x1p53);
  return ldexp(Real(digits), exponent - 53);
}

/// Returns e^x. Where that is zero in fp64, it skips the slow argument reduction.
Real decay(const Real& x) { return x < -2000 ? Real(0) : exp(x); }

std::vector<float> vector_at(const TensorView& tensor, std::int64_t token, int head, int size) {
  std::vector<float> vector(size);
  for (int c = 0; c < size; ++c) vector[c] = tensor.at(token, head, c);
  return vector;
}

std::int64_t position_of(const Options& options, const RequestInputs& request, std::int64_t row) {
  return options.alignment == Alignment::top_left ? row : request.kv_len - request.q_len + row;
}

bool sees(const Options& options, std::int64_t p, std::int64_t j) {
  if (options.window_left >= 0 && j < p - options.window_left) return false;
  if (options.chunk > 0 && (p < 0 || j / options.chunk != p / options.chunk)) return false;
  if (options.causal) return j <= p;
  return options.window_right < 0 || j <= p + options.window_right;
}

std::vector<Key> visible_keys(const Semantics& semantics, const RequestInputs& request, const RowId& id,
                              double slope) {
  const Options& options = semantics.options;
  const int size = semantics.heads.qk_size;
  const std::int64_t p = position_of(options, request, id.row);
  const Descale descale = request.descales.of(id.head / semantics.heads.group());
  const Real scale = (options.scale ? Real(*options.scale) : 1 / sqrt(Real(size))) * descale.q * descale.k;
  const Real cap = options.softcap;
  const bool tempered = options.temperature_len > 0 && p > options.temperature_len;
  const Real temperature = tempered ? log(Real(p)) / log(Real(options.temperature_len)) : Real(1);
  const std::vector<float> q = vector_at(request.q, id.row, id.head, size);
  const ScoreBound bound(setting_of(semantics, request), {magnitudes_of(q, request.q.dtype), rounded(scale),
                                                          rounded(temperature), slope, descale});
  std::vector<Key> keys;
  for (std::int64_t j = 0; j < request.kv_len; ++j) {
    if (!sees(options, p, j)) continue;
    const double bias = request.bias.data != nullptr ? request.bias.at(id.row, id.head, j) : 0;
    if (bias == -kInfinity) continue;
    const std::vector<float> k = vector_at(request.k, j, id.head / semantics.heads.group(), size);
    Real dot = 0;
    double abs_dot = 0;
    for (int c = 0; c < size; ++c) {
      const double product = double{q[c]} * k[c];  // This needs at most 48 bits, so it is exact.
      if (product != 0) dot += exactly(product);
      abs_dot += std::abs(product);
    }
    Real s = scale * dot;
    if (cap > 0) s = cap * (abs(s) > 1000 * cap ? Real(s.sign()) : tanh(s / cap));
    const double error = bound.error(rounded(dot), abs_dot, rounded(s), magnitudes_of(k, request.k.dtype));
    s = s * temperature - Real(slope) * std::abs(p - j);
    keys.push_back({j, s + exactly(bias), error + bound.bias_error(rounded(s), bias)});
  }
  return keys;
}

Real in_conventions(Real lse, const Semantics& semantics, const RequestInputs& request, std::int64_t row,
                    double slope) {
  const Options& options = semantics.options;
  if (semantics.conventions.alibi_shift == AlibiShift::position_without_window) {
    if (options.window_left < 0 && (options.causal || options.window_right == 0))
      lse += Real(slope) * position_of(options, request, row);
  } else if (options.causal) {
    switch (semantics.conventions.alibi_shift) {
      case AlibiShift::none:
      case AlibiShift::position_without_window: break;
      case AlibiShift::position: lse += Real(slope) * position_of(semantics.options, request, row); break;
      case AlibiShift::length_difference: lse += Real(slope) * (request.kv_len - request.q_len); break;
      case AlibiShift::row: lse += Real(slope) * row; break;
    }
  }
  return semantics.conventions.lse_base == LseBase::two ? lse / log(Real(2)) : lse;
}

}  // namespace

RowAnswer exact_row(const Problem& problem, const RowId& id, std::vector<Element>& out) {
  const Semantics& semantics = problem.semantics;
  const RequestInputs& request = problem.requests[id.request];
  const int size = semantics.heads.v_size;
  const double slope = request.slopes.empty() ? 0 : request.slopes[id.head];
  const double sink = semantics.options.sinks.empty() ? -kInfinity : semantics.options.sinks[id.head];
  const std::vector<Key> keys = visible_keys(semantics, request, id, slope);
  out.assign(size, Element{});
  if (keys.empty() && sink == -kInfinity) {
    return {id, out, {semantics.conventions.empty_lse == EmptyLse::plus_infinity ? kInfinity : -kInfinity}};
  }

  Real max = sink;
  for (const Key& key : keys) max = std::max(max, key.score);
  std::vector<Real> terms;
  terms.reserve(keys.size());
  Real sum = decay(sink - max);
  for (const Key& key : keys) sum += terms.emplace_back(decay(key.score - max));

  const std::int64_t span = keys.empty() ? 0 : keys.back().index - keys.front().index + 1;
  const double descale = request.descales.of(id.head / semantics.heads.group()).v;
  RowBound bound(setting_of(semantics, request), slope, descale, {span, rounded(max), rounded(log(sum))});
  bound.add_sink(rounded(decay(sink - max) / sum), sink);
  std::vector<Real> value(size);
  std::vector<double> spread(size);
  for (std::size_t n = 0; n < keys.size(); ++n) {
    const std::vector<float> v = vector_at(request.v, keys[n].index, id.head / semantics.heads.group(), size);
    const Real weight = terms[n] / sum;
    const double weight_error = bound.add_key(rounded(weight), rounded(max - keys[n].score),
                                              keys[n].score_error, magnitudes_of(v, request.v.dtype));
    for (int c = 0; c < size; ++c) {
      if (v[c] != 0) value[c] += weight * exactly(v[c]);
      spread[c] += weight_error * std::abs(v[c]);
    }
  }
  if (!keys.empty()) {
    for (int c = 0; c < size; ++c) out[c] = bound.output(rounded(value[c] * descale), spread[c] * descale);
  }
  const Real lse = in_conventions(max + log(sum), semantics, request, id.row, keys.empty() ? 0 : slope);
  return {id, out, bound.lse(rounded(lse)), bound.largest_weight()};
}

}  // namespace attnfuzz::oracle
