#include "oracle/attention/statistical/row_test.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "oracle/attention/bound/rounding.hpp"
#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/statistical/running_sums.hpp"

namespace attnfuzz::oracle {
namespace {

using Columns = std::vector<double>;

/// The test linearises each error's effect, which is safe only while the denominator's error is below this.
constexpr double kMostUncertainty = 0.5;
/// The test assumes that a denominator summed on an FP8 matrix unit moves to fp32 after this many keys.
constexpr double kFp8TileKeys = 256;

/// Totals over the groups of keys that share one kind of error.
struct GroupTotals {
  double sizes = 0;
  double squared_sizes = 0;
  double squared_counts = 0;
};

/// The longest partial sum of a group can be small in a column where the group's error is large, as when each
/// key has a column of its own. This finds the variance that such a column needs.
class ColumnFloors {
 public:
  explicit ColumnFloors(std::size_t size)
      : last_(size), peak_(size), steps_(size), peaks_(size), given_(size) {}

  void add_partial_sum(const Columns& sum) {
    for (std::size_t c = 0; c < sum.size(); ++c) {
      steps_[c] += (sum[c] - last_[c]) * (sum[c] - last_[c]);
      peak_[c] = std::max(peak_[c], sum[c] * sum[c]);
      last_[c] = sum[c];
    }
  }

  void end_group(const Columns& direction) {
    for (std::size_t c = 0; c < direction.size(); ++c) {
      peaks_[c] += peak_[c];
      given_[c] += direction[c] * direction[c];
      last_[c] = peak_[c] = 0;
    }
  }

  /// The squared peak of a random walk is just under twice its variance, so unrelated values get nothing.
  double missing_width(std::size_t c) const {
    return std::sqrt(std::max(std::max(steps_[c], peaks_[c] / 2) - given_[c], 0.0));
  }

 private:
  Columns last_;
  Columns peak_;
  Columns steps_;  ///< The sum of squares if every key rounds by itself.
  Columns
      peaks_;  ///< The sum of squares if each group's error follows its largest partial sum in the column.
  Columns given_;
};

/// Rounds to `bits` fraction bits: towards zero, to nearest with ties to even, and with ties away from zero.
std::array<float, 3> roundings_of(float value, unsigned bits) {
  const auto word = std::bit_cast<std::uint32_t>(value);
  const unsigned shift = 23 - bits;
  return {std::bit_cast<float>(word >> shift << shift),
          std::bit_cast<float>(shift_to_nearest(word, shift) << shift),
          std::bit_cast<float>((word + (1U << (shift - 1))) >> shift << shift)};
}

class AllowanceBuilder {
 public:
  AllowanceBuilder(const RowUnderTest& row, RowModel model)
      : row_(row),
        setting_(setting_of(row.semantics, row.request)),
        model_(std::move(model)),
        size_(row.semantics.heads.v_size),
        v_(size_),
        exact_(size_),
        units_(size_) {
    for (const KeyErrors& key : model_.keys) {
      const float* v = v_of(key);
      const double weight = key.weight * row.rule.descale.v;
      for (std::size_t c = 0; c < size_; ++c) {
        exact_[c] += weight * v[c];
        units_[c] += weight * std::abs(v[c]);
      }
    }
    for (double& unit : units_) unit = 1 / (unit + model_.underflow);
  }

  std::optional<Allowance> build(Correlation correlation) {
    if (!std::ranges::all_of(exact_, [](double value) { return std::isfinite(value); })) return std::nullopt;
    Allowance allowance(setting_, exact_, correlation);
    GroupTotals weights;  // These are the totals of the last kind.
    vectorised([&] {
      for (const auto kind :
           {&KeyErrors::of_dot, &KeyErrors::smooth, &KeyErrors::of_split, &KeyErrors::of_weight})
        weights = add_groups(kind, allowance);
    });
    if (correlation == Correlation::measured && q_error(setting_) > 0) add_roundings_of_q(allowance);
    add_roundings_of_v(allowance);

    // Equal weights give equal terms, whose rounding errors in a running sum do not average out.
    const double alike = std::min(
        1.0, kDeviations * std::sqrt(std::max(weights.squared_counts, squared_counts_in_last_place()) / 3) /
                 static_cast<double>(model_.keys.size()));
    add_running_sums(accumulator(sum_epsilon(setting_), alike), 1, allowance);
    if (setting_.arithmetic.steps.has(Step::narrow_partials)) add_narrow_partials(allowance);

    // A kernel may sum its denominator from weights that are not rounded.
    const double common =
        model_.common + std::min(weights.sizes, kDeviations * std::sqrt(weights.squared_sizes / 3));
    // A denominator that is too large makes the output too small.
    const SumError denominator = denominator_error(alike);
    allowance.add_common(common + denominator.above, common + denominator.below);
    for (std::size_t c = 0; c < size_; ++c) allowance.add_fixed(c, model_.underflow);
    const double uncertainty = common + std::max(denominator.below, denominator.above) + model_.score_errors;
    if (!(uncertainty < kMostUncertainty)) return std::nullopt;
    allowance.finish(1 / (1 - uncertainty));
    return allowance;
  }

 private:
  /// Returns the key's V without its descale, or zeros for the sink. The result is valid until the next call.
  const float* v_of(const KeyErrors& key) {
    if (key.key == KeyErrors::kSink) {
      std::ranges::fill(v_, 0.0F);
    } else {
      read_vector(row_.request.v, key.key, row_.rule.kv_head, v_);
    }
    return v_.data();
  }

  /// Adds to `sum` the output's change if the key's weight grows by `amount`.
  void move_weight(const KeyErrors& key, double amount, Columns& sum) {
    const float* v = v_of(key);
    const double descale = row_.rule.descale.v;
    for (std::size_t c = 0; c < size_; ++c) sum[c] += amount * (descale * v[c] - exact_[c]);
  }

  double squared_length(const Columns& change) const {
    return std::transform_reduce(change.begin(), change.end(), units_.begin(), 0.0, std::plus{},
                                 [](double column, double unit) { return column * unit * column * unit; });
  }

  /// Each group of keys that share an error counts as one rounding. The error may change its sign inside the
  /// group, so the group's direction is the longest of its partial sums.
  GroupTotals add_groups(SharedError KeyErrors::* kind, Allowance& allowance) {
    std::vector<std::pair<double, const KeyErrors*>> order;
    for (const KeyErrors& key : model_.keys) {
      if ((key.*kind).size > 0) order.emplace_back((key.*kind).place, &key);
    }
    std::ranges::sort(order, std::greater{});
    GroupTotals totals;
    Columns sum(size_);
    Columns direction(size_);
    ColumnFloors floors(size_);
    for (auto next = order.begin(); next != order.end();) {
      const SharedError& first = next->second->*kind;
      std::ranges::fill(sum, 0.0);
      double longest = -1;
      double size = 0;
      double count = 0;
      do {
        const KeyErrors& key = *next->second;
        size += (key.*kind).size;
        count += 1;
        move_weight(key, (key.*kind).size, sum);
        floors.add_partial_sum(sum);
        const double length = squared_length(sum);
        if (length >= longest) std::tie(longest, direction) = std::tie(length, sum);
        ++next;
      } while (next != order.end() && first.place - next->first <= first.reach);
      allowance.add_random(direction);
      floors.end_group(direction);
      totals = {totals.sizes + size, totals.squared_sizes + size * size,
                totals.squared_counts + count * count};
    }
    for (std::size_t c = 0; c < size_; ++c) allowance.add_random(c, floors.missing_width(c));
    return totals;
  }

  /// Rounding one element of Q moves every score, and elements of equal magnitude round alike.
  void add_roundings_of_q(Allowance& allowance) {
    std::vector<float> q(row_.semantics.heads.qk_size);
    std::vector<float> k(q.size());
    read_vector(row_.request.q, row_.id.row, row_.id.head, q);
    std::map<float, Columns> by_magnitude;
    std::vector<double*> directions;
    directions.reserve(q.size());
    for (const float element : q)
      directions.push_back(by_magnitude.try_emplace(std::abs(element), size_).first->second.data());
    Columns change(size_);
    for (const KeyErrors& key : model_.keys) {
      if (key.key == KeyErrors::kSink) continue;
      std::ranges::fill(change, 0.0);
      move_weight(key, key.weight * key.gain * q_error(setting_), change);
      read_vector(row_.request.k, key.key, row_.rule.kv_head, k);
      vectorised([&] {
        for (std::size_t d = 0; d < q.size(); ++d) {
          const double product = double{q[d]} * k[d];
          for (std::size_t c = 0; c < size_; ++c) directions[d][c] += product * change[c];
        }
      });
    }
    for (const auto& entry : by_magnitude) allowance.add_random(entry.second);
  }

  /// V is known, so this computes its rounding errors, and allows each column the worst of three modes.
  void add_roundings_of_v(Allowance& allowance) {
    const auto add = [&](unsigned bits) {
      std::vector<std::array<double, 3>> errors(size_);
      for (const KeyErrors& key : model_.keys) {
        const float* v = v_of(key);
        for (std::size_t c = 0; c < size_; ++c) {
          const float value = v[c] * row_.rule.descale.v;
          for (std::size_t mode = 0; const float rounded : roundings_of(value, bits))
            errors[c].at(mode++) += key.weight * (rounded - value);
        }
      }
      for (std::size_t c = 0; c < size_; ++c)
        allowance.add_fixed(c, std::max(std::ranges::max(errors[c]), -std::ranges::min(errors[c])));
    };
    const bool descaled = rounds_after_descale(setting_, setting_.v, row_.rule.descale.v);
    const Dtype working = setting_.working(setting_.v);
    if (takes_fp32_step(setting_, Step::tf32, setting_.v) || (descaled && working == Dtype::fp16)) add(10);
    if (takes_fp32_step(setting_, Step::bf16_operands, setting_.v) || (descaled && working == Dtype::bf16))
      add(7);
  }

  /// Groups the weights that differ by less than an fp32 sum can resolve, and sums the squared group sizes.
  double squared_counts_in_last_place() const {
    std::vector<double> places;
    places.reserve(model_.keys.size());
    for (const KeyErrors& key : model_.keys) places.push_back(std::floor(key.weight / (2 * kEpsilon)));
    std::ranges::sort(places);
    double sum = 0;
    for (auto first = places.begin(); first != places.end();) {
      const auto end = std::find_if(first + 1, places.end(), [&](double place) { return place != *first; });
      sum += std::pow(static_cast<double>(end - first), 2);
      first = end;
    }
    return sum;
  }

  /// `alike` is the share of the terms that lose or gain the maximum. The other terms lose half of it.
  Accumulator accumulator(double epsilon, double alike) const {
    // A matrix unit truncates its result once per four keys, or three times if it builds fp32 from TF32. A
    // dense mask may hide three of the four keys. An FP8 unit truncates only when the sum gains a bit.
    const double spread =
        static_cast<double>(row_.rule.keys.size()) / static_cast<double>(model_.keys.size());
    const double cuts = epsilon > kEpsilon ? 0 : setting_.working(setting_.v) == Dtype::fp32 ? 0.75 : 0.25;
    return {epsilon, epsilon * (1 + alike) / 2, epsilon * cuts * (1 + alike) * std::clamp(spread, 1.0, 4.0),
            epsilon * alike};
  }

  /// Adds the errors of a running sum that takes the total of `stride` keys in each step.
  void add_running_sums(const Accumulator& accumulator, std::int64_t stride, Allowance& allowance) {
    RunningSums sums(accumulator, exact_, std::ssize(model_.keys) / stride);
    Columns terms(size_);
    for (auto key = model_.keys.begin(); key != model_.keys.end();) {
      std::ranges::fill(terms, 0.0);
      for (const std::int64_t part = key->key / stride; key != model_.keys.end() && key->key / stride == part;
           ++key) {
        const float* v = v_of(*key);
        const double weight = key->weight * row_.rule.descale.v;
        for (std::size_t c = 0; c < size_; ++c) terms[c] += weight * v[c];
      }
      sums.add(terms);
    }
    for (std::size_t c = 0; c < size_; ++c) {
      const SumError error = sums.error(c);
      allowance.add_fixed(c, error.below, error.above);
      allowance.add_random(c, error.noise);
    }
  }

  void add_narrow_partials(Allowance& allowance) {
    const Dtype dtype = partials_type(setting_);
    const double unit = roundoff(dtype, setting_.arithmetic);
    add_running_sums({unit, unit, truncates(dtype, setting_.arithmetic) ? unit : 0, unit},
                     std::max(setting_.arithmetic.keys_per_partial, 1), allowance);
    // The partial results of all splits may be equal, and then round alike.
    for (std::size_t c = 0; c < size_; ++c) allowance.add_fixed(c, unit * std::abs(exact_[c]));
  }

  /// The noise is included in the limits on either side.
  SumError denominator_error(double alike) const {
    const double total = 1 - model_.sink_weight;
    RunningSums sum(accumulator(kEpsilon, alike), {&total, 1}, std::ssize(model_.keys), model_.sink_weight);
    for (const KeyErrors& key : model_.keys) {
      if (key.key != KeyErrors::kSink) sum.add({&key.weight, 1});
    }
    const double tile = std::min(kFp8TileKeys, static_cast<double>(model_.keys.size()));
    const SumError error = sum.error(0);
    const double rest =
        kDeviations * error.noise / std::numbers::sqrt3 + (sum_epsilon(setting_) - kEpsilon) * tile / 2;
    return {error.below + rest, error.above + rest};
  }

  const RowUnderTest& row_;
  Setting setting_;
  RowModel model_;
  std::size_t size_;
  std::vector<float> v_;
  Columns exact_;
  Columns units_;  ///< The reciprocal of each column's sum of weight times |v|.
};

}  // namespace

std::optional<Allowance> allowance_for(const RowUnderTest& row, Correlation correlation) {
  RowModel model = model_of(row, correlation);
  if (model.keys.empty() || !(model.score_errors < kMostUncertainty)) return std::nullopt;
  return AllowanceBuilder(row, std::move(model)).build(correlation);
}

RowUnderTest stated_row(const Problem& problem, const RowId& id) {
  const RequestInputs& request = problem.requests[id.request];
  return {problem.semantics, request, id, rule_of(problem.semantics, request, id)};
}

std::vector<double> output_row(const Problem& problem, std::span<const RequestOutputs> outputs,
                               const RowId& id) {
  std::vector<double> got(problem.semantics.heads.v_size);
  for (int c = 0; c < std::ssize(got); ++c) got[c] = outputs[id.request].out.at(id.row, id.head, c);
  return got;
}

}  // namespace attnfuzz::oracle
