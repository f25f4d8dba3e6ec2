#include "oracle/attention/statistical/key_errors.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/cpu/row_softmax.hpp"

namespace attnfuzz::oracle {
namespace {

/// A cubic exponential's error has a period of ln 2 in the score, so it changes little over this distance.
constexpr double kSmoothReach = 0.25;
/// The errors of split-KV merges are modelled for this many splits. More of them average out better.
constexpr double kModelledSplits = 8;
/// Each rescaling takes an exponential (2.5 fp32 roundings) and a product.
constexpr double kRescaleRoundings = 3.5;

struct Scores {
  std::vector<double> values;
  std::vector<double> errors;  ///< As in the bound, but assuming fp32 products.
};

Scores scores_of(const RowUnderTest& row, const Setting& setting, const Products& products) {
  const RowRule& rule = row.rule;
  const RowFacts facts{products.q, rule.scale, rule.temperature, rule.slope, rule.descale};
  ScoreBound bound(setting, facts);
  bound.assume_fp32_products(facts);
  Scores scores{products.dots, products.abs_dots};
  RowSoftmax().score(bound, row.semantics, row.request, row.id.row, rule,
                     {scores.values.data(), scores.errors.data(), products.k.data()});
  for (std::int64_t n = 0; n < rule.keys.size(); ++n) {
    const std::int64_t key = rule.keys.begin + n;
    if (key >= row.hidden.begin && key < row.hidden.end) scores.values[n] = -kInfinity;
  }
  return scores;
}

/// Counts how often a running maximum rises, assuming that a new split begins every 256 keys.
double rescalings(auto&& scores) {
  double count = 0;
  double max = 0;
  for (std::int64_t n = 0; const double score : scores) {
    if (n++ % 256 == 0) max = -kInfinity;
    count += score > max ? 1 : 0;
    max = std::max(max, score);
  }
  return count;
}

Softmax softmax_of(const std::vector<double>& scores, double sink) {
  Softmax softmax{std::ssize(scores), std::max(std::ranges::max(scores), sink)};
  double sum = std::exp(sink - softmax.max);
  for (const double score : scores) sum += std::exp(score - softmax.max);
  softmax.log_sum = std::log(sum);
  return softmax;
}

/// The errors of one key's score, grouped by how they vary from key to key.
struct ScoreErrors {
  double of_dot = 0;
  double of_score = 0;
  double smooth = 0;
};

class RowModeller {
 public:
  RowModeller(const RowUnderTest& row, Correlation correlation)
      : row_(row),
        setting_(setting_of(row.semantics, row.request)),
        products_(products_of(row)),
        scores_(scores_of(row, setting_, products_)),
        softmax_(softmax_of(scores_.values, row.rule.sink)),
        bound_(setting_, row.rule.slope, row.rule.descale.v, softmax_),
        has_bias_(row.rule.slope != 0 || row.rule.bias_gain != 0),
        truncates_(setting_.arithmetic.steps.has(Step::truncation) ||
                   setting_.arithmetic.steps.has(Step::tf32)),
        independent_q_error_(correlation == Correlation::ignored ? q_error(setting_) : 0),
        split_error_(
            bound_.softmax_error(setting_, row.rule.slope) +
            kRescaleRoundings * kEpsilon *
                std::max(rescalings(scores_.values), rescalings(std::views::reverse(scores_.values)))) {
    // Rounding a stored score is not a smooth error, so leave it out, unless a bias is rounded with it.
    Setting unstored = setting_;
    unstored.arithmetic.steps.set(Step::narrow_scores, false);
    smooth_errors_ = has_bias_ || unstored.arithmetic == setting_.arithmetic
                         ? scores_.errors
                         : scores_of(row, unstored, products_).errors;
  }

  RowModel model() const {
    RowModel model{.common = bound_.softmax_error(setting_, row_.rule.slope) +
                             (truncates_ ? weight_roundoff(setting_) : 0),
                   .underflow = bound_.output_underflow()};
    for (std::int64_t n = 0; n < row_.rule.keys.size(); ++n) {
      if (scores_.values[n] != -kInfinity) add_key(n, model);
    }
    if (const double sink = row_.rule.sink; sink != -kInfinity) {
      add({.of_dot = {kInfinity}}, sink, {.of_score = bound_.sink_error(sink)}, model);
      model.sink_weight = model.keys.back().weight;
    }
    return model;
  }

 private:
  /// The typical error of one dot product on a matrix unit that keeps only 13 fraction bits.
  double coarse_sum_error(std::int64_t n) const {
    if (dot_epsilon(setting_) == kEpsilon) return 0;
    const double partial_sum =
        std::min(products_.abs_dots[n], std::abs(products_.dots[n]) + 3 * products_.lengths[n]);
    const double terms = setting_.qk_size;
    return dot_epsilon(setting_) * partial_sum * (terms / 16 + products_.imbalances[n] + std::sqrt(terms));
  }

  void add_key(std::int64_t n, RowModel& model) const {
    const RowRule& rule = row_.rule;
    const double scale = std::abs(rule.scale);
    const double dot = std::abs(products_.dots[n]);
    // Equal elements of K round alike, and then their errors add up as the dot product does.
    const double of_k = kv_error(setting_, setting_.k, rule.descale.k) * std::max(products_.lengths[n], dot) +
                        coarse_sum_error(n);
    const double of_q = q_error(setting_) * std::max(products_.lengths[n], dot);
    double slope_of_cap = 1;
    if (setting_.cap > 0)
      slope_of_cap -= std::pow(std::tanh(std::max(dot - of_k - of_q, 0.0) * scale / setting_.cap), 2);
    const double gain = scale * slope_of_cap * rule.temperature;

    const double rounded = of_k + independent_q_error_ * products_.lengths[n];
    const ScoreErrors errors{.of_dot = scores_.errors[n] + gain * rounded,
                             .of_score = has_bias_ ? scores_.errors[n] : 0,
                             .smooth = smooth_errors_[n] + gain * (of_k + (truncates_ ? of_q : 0))};
    add({.key = rule.keys.begin + n,
         .gain = std::copysign(gain, rule.scale),
         .of_dot = {scale * products_.dots[n], std::max(scale * rounded, errors.of_dot)}},
        scores_.values[n], errors, model);
  }

  void add(KeyErrors key, double score, ScoreErrors errors, RowModel& model) const {
    const double gap = softmax_.max - score;
    const double log_weight = -gap - softmax_.log_sum;
    key.weight = std::exp(log_weight);
    const auto moved = [&](double error) {
      return error < 0x1p-4 ? key.weight * error * (1 + error) : std::exp(log_weight + error) - key.weight;
    };
    errors.of_score += gap * bound_.error_per_gap();
    const double unbiased = errors.of_dot + errors.of_score;
    const double roundoff = weight_roundoff(setting_);
    const double rounding = std::max(roundoff * key.weight, std::min(key.weight, bound_.weight_underflow()));
    // The exponential turns an unbiased error h of a score into a bias of up to h^2 / 2. The mean loss of
    // truncation varies with the weight's leading digits.
    errors.smooth += std::min(unbiased * unbiased / 2, unbiased) + exponential_error(setting_) +
                     split_error_ + (truncates_ ? roundoff / 4 : 0);

    key.of_dot.size = moved(errors.of_dot);
    // All weights that underflow to zero err in the same way.
    const double reach = rounding < key.weight ? rounding / key.weight + errors.of_score : kInfinity;
    key.of_weight = {score, reach, rounding + moved(errors.of_score)};
    key.smooth = {score, kSmoothReach, moved(errors.smooth)};
    key.of_split = {static_cast<double>(key.key), static_cast<double>(softmax_.keys) / kModelledSplits,
                    moved(split_error_)};
    model.score_errors += moved(unbiased + errors.smooth);
    model.keys.push_back(key);
  }

  const RowUnderTest& row_;
  Setting setting_;
  Products products_;
  Scores scores_;
  Softmax softmax_;
  RowBound bound_;
  bool has_bias_;
  bool truncates_;
  double independent_q_error_;
  double split_error_;
  std::vector<double> smooth_errors_;
};

}  // namespace

Products products_of(const RowUnderTest& row) {
  std::vector<float> q(row.semantics.heads.qk_size);
  std::vector<float> k(q.size());
  read_vector(row.request.q, row.id.row, row.id.head, q);
  Products products{.q = magnitudes_of(q, row.request.q.dtype)};
  for (std::int64_t key = row.rule.keys.begin; key < row.rule.keys.end; ++key) {
    read_vector(row.request.k, key, row.rule.kv_head, k);
    double dot = 0;
    double abs_dot = 0;
    double squares = 0;
    int signs = 0;
    for (std::size_t c = 0; c < q.size(); ++c) {
      const double product = double{q[c]} * k[c];
      dot += product;
      abs_dot += std::abs(product);
      squares += product * product;
      signs += static_cast<int>(product > 0) - static_cast<int>(product < 0);
    }
    products.dots.push_back(dot);
    products.abs_dots.push_back(abs_dot);
    products.lengths.push_back(std::sqrt(squares));
    products.imbalances.push_back(std::abs(signs));
    products.k.push_back(magnitudes_of(k, row.request.k.dtype));
  }
  return products;
}

RowModel model_of(const RowUnderTest& row, Correlation correlation) {
  return row.rule.keys.empty() ? RowModel{} : RowModeller(row, correlation).model();
}

}  // namespace attnfuzz::oracle
