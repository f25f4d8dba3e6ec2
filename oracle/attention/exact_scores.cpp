#include "oracle/attention/exact_scores.hpp"

#include "oracle/attention/bound/score_bound.hpp"

namespace attnfuzz::oracle::multiprecision {
namespace {

bool sees(const Options& options, std::int64_t p, std::int64_t j) {
  if (options.window_left >= 0 && j < p - options.window_left) return false;
  if (options.chunk > 0 && (p < 0 || j / options.chunk != p / options.chunk)) return false;
  if (options.causal) return j <= p;
  return options.window_right < 0 || j <= p + options.window_right;
}

}  // namespace

Real exactly(double x) {
  if (!std::isfinite(x)) return x;
  int exponent = 0;
  const auto digits = static_cast<std::int64_t>(std::frexp(x, &exponent) * 0x1p53);
  return ldexp(Real(digits), exponent - 53);
}

Real decay(const Real& x) { return x < -2000 ? Real(0) : exp(x); }

std::vector<float> vector_at(const TensorView& tensor, std::int64_t token, int head, int size) {
  std::vector<float> vector(size);
  for (int c = 0; c < size; ++c) vector[c] = tensor.at(token, head, c);
  return vector;
}

std::int64_t position_of(const Options& options, const RequestInputs& request, std::int64_t row) {
  return options.alignment == Alignment::top_left ? row : request.kv_len - request.q_len + row;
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
    const Real per_dot = scale * temperature * (cap > 0 ? 1 - (s / cap) * (s / cap) : Real(1));
    const double error = bound.error(rounded(dot), abs_dot, rounded(s), magnitudes_of(k, request.k.dtype));
    s = s * temperature - Real(slope) * std::abs(p - j);
    keys.push_back({j, s + exactly(bias), error + bound.bias_error(rounded(s), bias), per_dot});
  }
  return keys;
}

}  // namespace attnfuzz::oracle::multiprecision
