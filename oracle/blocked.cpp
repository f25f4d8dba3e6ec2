#include "oracle/blocked.hpp"

#include <numbers>

namespace attnfuzz::oracle {
namespace {

/// One row's way from dot products to weights. Both arrays start at its first visible key, and change in
/// place.
class RowSoftmax {
 public:
  RowSoftmax(const Semantics& semantics, const RequestInputs& request, const RowId& id)
      : semantics_(semantics),
        request_(request),
        row_(id.row),
        own_(position(semantics.options, request, id.row)),
        keys_(visible(semantics.options, request, id.row)),
        slope_(request.slopes.empty() ? 0 : request.slopes[id.head]),
        sink_(semantics.options.sinks.empty() ? -kInfinity : semantics.options.sinks[id.head]),
        softmax_{keys_.size(), sink_, 0} {}

  const KeyRange& keys() const { return keys_; }

  /// Dot products and sums of |q·k| become scores and their errors.
  void score(const KeyCache& cache, const Magnitudes& q, double* values, double* sizes) {
    const Options& options = semantics_.options;
    const double scale = options.scale ? *options.scale : 1 / std::sqrt(semantics_.heads.qk_size);
    const double cap = options.softcap;
    const double temperature = temperature_factor(options, own_);
    const ScoreBound bound(semantics_, request_, {q, scale, temperature, slope_});
    double max = sink_;
    for (std::int64_t n = 0; n < keys_.size(); ++n) {
      const std::int64_t key = keys_.begin + n;
      const double capped = cap > 0 ? cap * std::tanh(scale * values[n] / cap) : scale * values[n];
      sizes[n] = bound.error(values[n], sizes[n], capped, cache.k_magnitudes(key));
      values[n] = capped * temperature - slope_ * static_cast<double>(std::abs(own_ - key));
      max = std::max(max, values[n]);
    }
    softmax_.max = max;
  }

  /// Scores and their errors become weights and theirs. `terms` is scratch.
  RowBound weigh(const KeyCache& cache, double* values, double* sizes, double* terms) {
    const double sink_term = term(sink_);
    double sum = sink_term;
    for (std::int64_t n = 0; n < keys_.size(); ++n) {
      terms[n] = term(values[n]);
      sum += terms[n];
    }
    softmax_.log_sum = std::log(sum);
    const double share = 1 / sum;
    RowBound bound(semantics_, request_, slope_, softmax_);
    bound.add_sink(sink_term * share, sink_);
    for (std::int64_t n = 0; n < keys_.size(); ++n) {
      const double gap = softmax_.max - values[n];
      values[n] = terms[n] * share;
      sizes[n] = bound.add_key(values[n], gap, sizes[n], cache.v_magnitudes(keys_.begin + n));
    }
    return bound;
  }

  Element lse(const RowBound& bound) const {
    const Conventions& conventions = semantics_.conventions;
    if (keys_.empty() && sink_ == -kInfinity) {
      return {conventions.empty_lse == EmptyLse::plus_infinity ? kInfinity : -kInfinity};
    }
    const double natural = softmax_.max + softmax_.log_sum + slope_ * static_cast<double>(lse_shift());
    return bound.lse(conventions.lse_base == LseBase::two ? natural * std::numbers::log2e : natural);
  }

 private:
  /// Dropping what is well below negligible keeps slow subnormal numbers out of the second product.
  double term(double score) const {
    const double exponent = score - softmax_.max;
    return exponent < kNegligibleLogWeight - 100 ? 0 : std::exp(exponent);
  }

  std::int64_t lse_shift() const {
    if (!semantics_.options.causal || keys_.empty()) return 0;
    switch (semantics_.conventions.alibi_shift) {
      case AlibiShift::none: break;
      case AlibiShift::position: return own_;
      case AlibiShift::length_difference: return request_.kv_len - request_.q_len;
      case AlibiShift::row: return row_;
    }
    return 0;
  }

  const Semantics& semantics_;
  const RequestInputs& request_;
  std::int64_t row_;
  std::int64_t own_;
  KeyRange keys_;
  double slope_;
  double sink_;
  Softmax softmax_;
};

/// The keys that any of the rows sees, from the start of a panel.
KeyRange keys_of_block(const Options& options, const RequestInputs& request, const KeyCache& cache,
                       std::span<const RowId> rows) {
  KeyRange keys;
  for (const RowId& id : rows) keys = hull(keys, visible(options, request, id.row));
  if (!keys.empty()) keys.begin = cache.panel_start(keys.begin);
  return keys;
}

void zero_outside(const KeyRange& seen, std::int64_t count, double* row) {
  std::fill(row, row + seen.begin, 0.0);
  std::fill(row + seen.end, row + count, 0.0);
}

}  // namespace

MatrixPair BlockSolver::Buffers::shape(std::int64_t rows, std::int64_t columns) {
  // An odd number of cache lines per row keeps the rows of a tile from competing for one cache set.
  const std::int64_t stride = whole_panels(columns) | kPanel;
  if (std::ssize(numbers_) < 2 * rows * stride) numbers_.resize(2 * rows * stride);
  return {numbers_.data(), numbers_.data() + rows * stride, stride};
}

MatrixPair BlockSolver::load_queries(const Heads& heads, const RequestInputs& request,
                                     std::span<const RowId> rows) {
  const MatrixPair queries = queries_.shape(std::ssize(rows), heads.qk_size);
  one_query_.resize(heads.qk_size);
  q_magnitudes_.resize(rows.size());
  for (std::int64_t r = 0; r < std::ssize(rows); ++r) {
    read_vector(request.q, rows[r].row, rows[r].head, one_query_);
    q_magnitudes_[r] = magnitudes_of(one_query_, request.q.dtype);
    for (std::int64_t c = 0; c < std::ssize(one_query_); ++c) {
      queries.values[r * queries.stride + c] = one_query_[c];
      queries.sizes[r * queries.stride + c] = std::abs(one_query_[c]);
    }
  }
  return queries;
}

std::span<const RowAnswer> BlockSolver::solve(const Semantics& semantics, const RequestInputs& request,
                                              const KeyCache& cache, std::span<const RowId> rows) {
  const std::int64_t count = std::ssize(rows);
  const std::int64_t v_size = semantics.heads.v_size;
  const KeyRange keys = keys_of_block(semantics.options, request, cache, rows);
  const MatrixPair queries = load_queries(semantics.heads, request, rows);
  const MatrixPair weights = weights_.shape(count, keys.size());
  const MatrixPair outputs = outputs_.shape(count, v_size);
  terms_.resize(keys.size());
  elements_.resize(count * v_size);
  bounds_.clear();
  answers_.clear();

  if (!keys.empty()) {
    multiply({queries, cache.k_from(keys.begin), weights, count, semantics.heads.qk_size,
              whole_panels(keys.size())});
  }
  for (std::int64_t r = 0; r < count; ++r) {
    RowSoftmax row(semantics, request, rows[r]);
    const KeyRange seen = row.keys().empty()
                              ? KeyRange{}
                              : KeyRange{row.keys().begin - keys.begin, row.keys().end - keys.begin};
    double* values = weights.values + r * weights.stride;
    double* sizes = weights.sizes + r * weights.stride;
    row.score(cache, q_magnitudes_[r], values + seen.begin, sizes + seen.begin);
    const RowBound bound = row.weigh(cache, values + seen.begin, sizes + seen.begin, terms_.data());
    zero_outside(seen, keys.size(), values);
    zero_outside(seen, keys.size(), sizes);
    bounds_.push_back(seen.empty() ? std::nullopt : std::optional(bound));
    answers_.push_back({rows[r], std::span(elements_).subspan(r * v_size, v_size), row.lse(bound)});
  }
  if (!keys.empty()) {
    multiply({weights, cache.v_from(keys.begin), outputs, count, keys.size(), whole_panels(v_size)});
  }
  for (std::int64_t r = 0; r < count; ++r) {
    const std::optional<RowBound> bound = bounds_[r];
    for (std::int64_t c = 0; c < v_size; ++c) {
      const std::int64_t at = r * outputs.stride + c;
      elements_[r * v_size + c] = bound ? bound->output(outputs.values[at], outputs.sizes[at]) : Element{};
    }
  }
  return answers_;
}

}  // namespace attnfuzz::oracle
