#include "oracle/attention/cpu/blocked.hpp"

#include <memory>

namespace attnfuzz::oracle {
namespace {

/// The range of keys that any of the rows sees, extended back to the start of a panel of K.
KeyRange keys_of_block(const KeyCache& cache, std::span<const RowRule> rules) {
  KeyRange keys;
  for (const RowRule& rule : rules) keys = hull(keys, rule.keys);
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
  const std::size_t bytes = 2 * rows * stride * sizeof(double);
  if (std::ssize(numbers_) < 2 * rows * stride + kPanel) numbers_.resize(2 * rows * stride + kPanel);
  void* start = numbers_.data();
  std::size_t room = numbers_.size() * sizeof(double);
  auto* aligned = static_cast<double*>(std::align(kPanel * sizeof(double), bytes, start, room));
  return {aligned, aligned + rows * stride, stride};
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
  rules_.clear();
  for (const RowId& id : rows) rules_.push_back(rule_of(semantics, request, id));
  return solve(semantics, request, cache, rows, rules_);
}

std::span<const RowAnswer> BlockSolver::solve(const Semantics& semantics, const RequestInputs& request,
                                              const KeyCache& cache, std::span<const RowId> rows,
                                              std::span<const RowRule> rules) {
  const std::int64_t count = std::ssize(rows);
  const std::int64_t v_size = semantics.heads.v_size;
  const KeyRange keys = keys_of_block(cache, rules);
  const MatrixPair queries = load_queries(semantics.heads, request, rows);
  const MatrixPair weights = weights_.shape(count, keys.size());
  const MatrixPair outputs = outputs_.shape(count, v_size);
  elements_.resize(count * v_size);
  weighed_.clear();
  answers_.clear();

  if (!keys.empty()) {
    Panels k = cache.k_from(keys.begin);
    k.tame = k.tame && !has_coarse_products(setting_of(semantics, request));
    multiply({queries, k, weights, count, semantics.heads.qk_size, whole_panels(keys.size())});
  }
  for (std::int64_t r = 0; r < count; ++r) {
    const KeyRange& own = rules[r].keys;
    const KeyRange seen = own.empty() ? KeyRange{} : KeyRange{own.begin - keys.begin, own.end - keys.begin};
    double* values = weights.values + r * weights.stride;
    double* sizes = weights.sizes + r * weights.stride;
    const KeyArrays arrays = own.empty()
                                 ? KeyArrays{}
                                 : KeyArrays{values + seen.begin, sizes + seen.begin,
                                             &cache.k_magnitudes(own.begin), &cache.v_magnitudes(own.begin)};
    softmax_.score(semantics, request, rows[r].row, rules[r], q_magnitudes_[r], arrays);
    weighed_.push_back(softmax_.weigh(semantics, request, rules[r], arrays));
    zero_outside(seen, keys.size(), values);
    zero_outside(seen, keys.size(), sizes);
    answers_.push_back({rows[r], std::span(elements_).subspan(r * v_size, v_size), weighed_.back().lse,
                        weighed_.back().bound.largest_weight()});
  }
  if (!keys.empty()) {
    multiply({weights, cache.v_from(keys.begin), outputs, count, keys.size(), whole_panels(v_size)});
  }
  for (std::int64_t r = 0; r < count; ++r) {
    const WeighedRow row = weighed_[r];
    for (std::int64_t c = 0; c < v_size; ++c) {
      const std::int64_t at = r * outputs.stride + c;
      elements_[r * v_size + c] = row.output(outputs.values[at], outputs.sizes[at]);
    }
  }
  return answers_;
}

}  // namespace attnfuzz::oracle
