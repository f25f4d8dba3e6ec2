#include "oracle/attention/causes/cached_row.hpp"

#include <numbers>
#include <numeric>

#include "oracle/attention/cpu/key_cache.hpp"

namespace attnfuzz::oracle {
namespace {

constexpr std::size_t kColumns = CachedRow::kColumns;

/// A softmax over some keys, not yet normalised.
struct Part {
  double max = -kInfinity;
  double sum = 0;
  std::array<double, kColumns> out{};
  std::array<double, kColumns> size{};

  Part() = default;
  Part(double score, const CachedRow::Columns& v) {
    if (!std::isfinite(score)) return;
    max = score;
    sum = 1;
    for (std::size_t c = 0; c < kColumns; ++c) size[c] = std::abs(out[c] = v[c]);
  }
};

Part operator+(const Part& a, const Part& b) {
  Part total = a.max < b.max ? b : a;
  const Part& lower = a.max < b.max ? a : b;
  if (lower.sum == 0 || lower.max - total.max < kNegligibleLogWeight) return total;
  const double factor = std::exp(lower.max - total.max);
  total.sum += factor * lower.sum;
  for (std::size_t c = 0; c < kColumns; ++c) {
    total.out[c] += factor * lower.out[c];
    total.size[c] += factor * lower.size[c];
  }
  return total;
}

/// Sums over a range of keys that slides right. It never subtracts, since one key can dwarf all the others.
class SlidingSum {
 public:
  SlidingSum(const double* scores, const CachedRow::Columns* values) : scores_(scores), values_(values) {}

  Part over(const KeyRange& keys) {
    if (keys.begin > middle_) {
      first_ = keys.begin;
      middle_ = end_ = keys.end;
      rest_ = {};
      tails_.assign(keys.size() + 1, {});
      for (std::int64_t n = keys.size(); n-- > 0;) tails_[n] = key(first_ + n) + tails_[n + 1];
    }
    for (; end_ < keys.end; ++end_) rest_ = rest_ + key(end_);
    return tails_[keys.begin - first_] + rest_;
  }

 private:
  Part key(std::int64_t index) const { return {scores_[index], values_[index]}; }

  const double* scores_;
  const CachedRow::Columns* values_;
  std::int64_t first_ = 0;
  std::int64_t middle_ = 0;
  std::int64_t end_ = 0;
  std::vector<Part> tails_{1};  ///< The sum from each key in [first_, middle_] up to middle_.
  Part rest_;                   ///< The sum over [middle_, end_).
};

/// The square, capped at 1. NaN also gives 1.
double cut_square(double ratio) { return std::abs(ratio) < 1 ? ratio * ratio : 1; }

/// Errors are relative to `size`, the sum of weight times |v|. The bound would grow with a fitted scale.
double squared_miss(double got, double value, double size, Dtype dtype) {
  return cut_square((got - value) / (size + std::abs(got) + smallest_normal(dtype)));
}

}  // namespace

CachedRow::CachedRow(const JudgedCall& call, const RowId& id, const Hypothesis& hypothesis)
    : call_(&call), id_(id), may_be_unbounded_(call.may_be_unbounded(id)) {
  const RequestOutputs& outputs = call.evidence().outputs[id.request];
  const OwnedAnswer answer = call.answer(hypothesis, id);
  const auto got = [&](int column) { return outputs.out.at(id.row, id.head, column); };
  const auto first = [&](std::size_t from, std::size_t to, auto merit) {
    const auto at = [&](std::size_t n) { return columns_.begin() + std::min(n, columns_.size()); };
    std::sort(at(from), columns_.end(),
              [&](int a, int b) { return std::pair(merit(a), b) > std::pair(merit(b), a); });
    return at(to);
  };
  columns_.resize(answer.out.size());
  std::iota(columns_.begin(), columns_.end(), 0);
  first(0, kColumns / 2, [&](int c) { return error_over_bound(answer.out[c], got(c)); });
  // Prefer nonzero columns for the rest, because with a probe V most columns are zero under any hypothesis.
  columns_.erase(first(kColumns / 2, kColumns, [&](int c) { return got(c) != 0; }), columns_.end());
  for (std::size_t c = 0; c < columns_.size(); ++c) got_[c] = got(columns_[c]);
  if (outputs.lse.data != nullptr) got_lse_ = outputs.lse.at(id.row, id.head, 0);
}

const CachedRow::Keys& CachedRow::keys_of(const CallUnderHypothesis& assumed, int kv_head) {
  const auto [entry, is_new] = keys_.try_emplace({assumed.other_inputs(), kv_head});
  Keys& keys = entry->second;
  if (!is_new) return keys;
  const RequestInputs& inputs = assumed.request(id_.request);
  keys = {products_of({assumed.semantics(), inputs, id_, {.kv_head = kv_head, .keys = {0, inputs.kv_len}}})};
  keys.values.resize(inputs.kv_len);
  std::vector<float> v(call_->heads().v_size);
  for (std::int64_t j = 0; j < inputs.kv_len; ++j) {
    read_vector(inputs.v, j, kv_head, v);
    keys.v.push_back(magnitudes_of(v, inputs.v.dtype));
    if (std::isinf(keys.v.back().largest)) continue;
    for (std::size_t c = 0; c < columns_.size(); ++c) keys.values[j][c] = v[columns_[c]];
  }
  return keys;
}

KeyArrays CachedRow::score(const CallUnderHypothesis& assumed, const RowRule& rule) {
  const Keys& keys = keys_of(assumed, rule.kv_head);
  const auto [begin, end] = rule.keys;
  values_.assign(keys.dots.begin() + begin, keys.dots.begin() + end);
  sizes_.assign(keys.abs_dots.begin() + begin, keys.abs_dots.begin() + end);
  const KeyArrays arrays{values_.data(), sizes_.data(), keys.k.data() + begin, keys.v.data() + begin};
  softmax_.score(assumed.semantics(), assumed.request(id_.request), id_.row, rule, keys.q, arrays);
  return arrays;
}

CachedRow::RowFit CachedRow::test(const Hypothesis& hypothesis) {
  const CallUnderHypothesis assumed = call_->under(hypothesis);
  const RowRule rule = assumed.rule(id_);
  const WeighedRow row =
      softmax_.weigh(assumed.semantics(), assumed.request(id_.request), rule, score(assumed, rule));
  const Columns* v = keys_of(assumed, rule.kv_head).values.data() + rule.keys.begin;
  std::array<double, kColumns> out{};
  std::array<double, kColumns> spread{};
  std::array<double, kColumns> size{};
  for (std::size_t n = 0; n < values_.size(); ++n) {
    for (std::size_t c = 0; c < kColumns; ++c) {
      out[c] += values_[n] * v[n][c];
      spread[c] += sizes_[n] * std::abs(v[n][c]);
      size[c] += values_[n] * std::abs(v[n][c]);
    }
  }

  RowFit fit{.fits = row.lse.bound < kInfinity || may_be_unbounded_, .lse_error = kInfinity};
  for (std::size_t c = 0; c < columns_.size(); ++c) {
    const Element element = row.output(out[c], spread[c]);
    fit.fits = fit.fits && element.admits(got_[c]);
    if (element.bound < kInfinity || !may_be_unbounded_)
      fit.miss += squared_miss(got_[c], out[c] * rule.descale.v, size[c] * rule.descale.v,
                               assumed.semantics().out_dtype) /
                  kColumns;
  }
  if (got_lse_) {
    fit.fits = fit.fits && row.lse.admits(*got_lse_);
    if (row.lse.bound < kInfinity || !may_be_unbounded_)
      fit.miss += cut_square(row.lse.error(*got_lse_)) / kColumns;
    const double unit = assumed.semantics().conventions.lse_base == LseBase::two ? std::numbers::ln2 : 1;
    if (row.has_keys) fit.lse_error = (*got_lse_ - row.lse.value) * unit;
  }
  return fit;
}

void CachedRow::sweep(Hypothesis hypothesis, const Placing& place, std::span<const double> values,
                      std::span<double> losses) {
  // Score every key once with the mask removed, because a row with no visible key would get an empty rule.
  const FaultModel open{
      .on_edges = [&](const Site& site, Edges& edges) { edges = {0, site.request().kv_len}; }};
  Hypothesis unmasked = hypothesis;
  unmasked.push_back({&open});
  const CallUnderHypothesis everything = call_->under(unmasked);
  const RowRule rule = everything.rule(id_);
  SlidingSum sliding(score(everything, rule).values, keys_of(everything, rule.kv_head).values.data());

  const CallUnderHypothesis assumed = call_->under(hypothesis);
  const Semantics& semantics = assumed.semantics();
  const double noise = unit_roundoff(semantics.out_dtype) / 100;
  const double lse_unit = semantics.conventions.lse_base == LseBase::two ? std::numbers::ln2 : 1;
  std::optional<KeyRange> last;
  double loss = 0;
  for (std::size_t n = 0; n < values.size(); ++n) {
    place(hypothesis, values[n]);
    const KeyRange keys = assumed.keys(id_);
    if (keys != last) {
      const Part part = sliding.over(keys) + Part(rule.sink, {});
      const double share = part.sum > 0 ? rule.descale.v / part.sum : 0;
      double squares = 0;
      for (std::size_t c = 0; c < columns_.size(); ++c)
        squares += squared_miss(got_[c], part.out[c] * share, part.size[c] * share, semantics.out_dtype);
      if (got_lse_ && (part.sum > 0 || std::isfinite(*got_lse_)))
        squares += cut_square(*got_lse_ * lse_unit - part.max - std::log(part.sum) - rule.lse_shift);
      loss = std::log(squares / kColumns + noise * noise);
      last = keys;
    }
    losses[n] += loss;
  }
}

std::vector<float> CachedRow::weights(const Hypothesis& hypothesis) {
  const CallUnderHypothesis assumed = call_->under(hypothesis);
  const RowRule rule = assumed.rule(id_);
  softmax_.weigh(assumed.semantics(), assumed.request(id_.request), rule, score(assumed, rule));
  std::vector<float> all(request().kv_len);
  std::copy(values_.begin(), values_.end(), all.begin() + rule.keys.begin);
  return all;
}

}  // namespace attnfuzz::oracle
