#include "oracle/attention/causes/rounding_models.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "oracle/attention/causes/lost_keys.hpp"
#include "oracle/attention/causes/step_variants.hpp"
#include "oracle/attention/statistical/row_test.hpp"
#include "support/stable_sort.hpp"

namespace attnfuzz::oracle {
namespace {

/// The models are compared on this many of the worst rows, or on as many as have this many keys in all.
constexpr std::size_t kModelledRows = 16;
constexpr std::int64_t kModelledKeys = 1 << 15;
/// A model may leave at most this share of the squared error. An unrelated model would add to it.
constexpr double kUnexplainedShare = 0.4;
/// A bound that leaves most elements unjudged would pass almost anything, so the model must then be closer.
constexpr double kUnexplainedIfUnjudged = 0.05;
/// A candidate is dropped if it leaves this many times as much as the best one.
constexpr double kWorseThanBest = 3;
/// With fewer keys than this, a model can fit by chance, so it does not rule out the steps without a model.
constexpr std::int64_t kDecisiveKeys = 32;

struct WrongRow {
  const JudgedCall* call;
  RowUnderTest row;
  std::vector<double> got;
  OwnedAnswer answer;
  std::optional<double> got_lse;

  /// The sum of the squared errors from the model, in units of the bound. Rounding the output explains some.
  double squares_from(const PlainRow& model, const PlainRow& exact) const {
    double sum = 0;
    const auto add = [&](double actual, double modelled, double bound) {
      if (bound == kInfinity || actual == modelled) return;
      const double ratio = std::abs(actual - modelled) / bound;
      sum += ratio < 1e3 ? ratio * ratio : 1e6;
    };
    for (std::size_t c = 0; c < got.size(); ++c) add(got[c], model.out[c], answer.out[c].bound);
    // The oracle's value has the subject's conventions, so only the model's change is taken from the model.
    const double unit = row.semantics.conventions.lse_base == LseBase::two ? std::numbers::log2e : 1;
    if (got_lse) add(*got_lse, answer.lse.value + unit * (model.lse - exact.lse), answer.lse.bound);
    return sum;
  }
};

std::vector<WrongRow> worst_rows_of(std::span<const JudgedCall> calls) {
  std::vector<std::tuple<float, const JudgedCall*, std::int64_t>> wrong;
  for (const JudgedCall& call : calls) {
    for (std::int64_t index = 0; index < std::ssize(call.ratios()); ++index) {
      if (call.ratios()[index] > 1) wrong.emplace_back(call.ratios()[index], &call, index);
    }
  }
  stable_sort_by(wrong, [](const auto& one) { return -std::get<0>(one); });
  std::vector<WrongRow> rows;
  for (std::int64_t keys = 0; const auto& [ratio, call, index] : wrong) {
    const RowId id = call->id_at(index);
    const Evidence& evidence = call->evidence();
    rows.push_back({call, stated_row(evidence.problem, id),
                    output_row(evidence.problem, evidence.outputs, id), call->answer({}, id)});
    if (const TensorView& lse = evidence.outputs[id.request].lse; lse.data != nullptr)
      rows.back().got_lse = lse.at(id.row, id.head, 0);
    keys += rows.back().row.rule.keys.size();
    if (rows.size() == kModelledRows || keys >= kModelledKeys) break;
  }
  return rows;
}

/// The share of the rows' squared error that the closest variant leaves. A kernel takes one variant in all
/// rows.
double share_left_by(const Hypothesis& steps, std::span<const WrongRow> rows) {
  std::vector<double> left(variants_of(steps, rows.front().row).size());
  for (const WrongRow& wrong : rows) {
    const PlainRow exact = plain_row(wrong.row);
    const double whole = wrong.squares_from(exact, exact);
    const Variants variants = variants_of(steps, wrong.row);
    for (std::size_t n = 0; n < left.size(); ++n)
      left[n] +=
          whole > 0 ? std::min(wrong.squares_from(plain_row(wrong.row, variants[n]), exact) / whole, 4.0) : 0;
  }
  return std::ranges::min(left) / static_cast<double>(rows.size());
}

/// Whether a kernel can take the step and yet differ from every model of it. The sums depend on the hardware,
/// and the weights on the running maximum once there is more than one tile.
bool may_escape_models(const Change& change, std::span<const WrongRow> rows) {
  constexpr std::int64_t kSmallestTile = 16;
  const Step step = *from_name<Step>(change.fault->name);
  const auto has_tiles = [](const WrongRow& wrong) { return wrong.row.rule.keys.size() > kSmallestTile; };
  return variants_of({change}, rows.front().row).empty() || step == Step::fp8_sums ||
         (step == Step::fp8_weights && std::ranges::any_of(rows, has_tiles));
}

bool is_admitted(const RowUnderTest& row, std::span<const double> got, Correlation correlation) {
  const std::optional<Allowance> allowance = allowance_for(row, correlation);
  return allowance && allowance->admits(got);
}

/// Whether the statistical test passes the rows once it knows of the steps. That test cannot judge a row
/// whose scores are too uncertain, and such a row is no evidence either way.
bool is_plausible_under(const Hypothesis& steps, std::span<const WrongRow> rows) {
  constexpr int kEnoughRows = 4;
  int admitted = 0;
  for (const WrongRow& wrong : rows) {
    const CallUnderHypothesis assumed = wrong.call->under(steps);
    const RowUnderTest row{assumed.semantics(), wrong.row.request, wrong.row.id, wrong.row.rule};
    if (!std::ranges::all_of(wrong.got, [](double value) { return std::isfinite(value); })) return false;
    const std::optional<Allowance> allowance = allowance_for(row, Correlation::ignored);
    if (!allowance) continue;
    if (!allowance->admits(wrong.got) && !is_admitted(row, wrong.got, Correlation::measured)) return false;
    if (++admitted == kEnoughRows) break;
  }
  return admitted > 0;
}

/// The bound and the statistical test must allow for the worst case of `fp8_sums`, which is far beyond its
/// usual error. The order of a kernel's sums is not known, but in any order the errors have about this
/// model's size.
bool are_fp8_sums_coarse_enough(const Hypothesis& steps, std::span<const WrongRow> rows) {
  constexpr double kMargin = 4;
  const auto is_sums = [](const Change& one) { return one.fault->name == name_of(Step::fp8_sums); };
  if (std::ranges::none_of(steps, is_sums)) return true;
  // Another step goes into the model if it has an exact one, and otherwise into the bound.
  Hypothesis in_model;
  Hypothesis in_bound;
  for (const Change& step : steps) {
    if (!is_sums(step)) (may_escape_models(step, rows) ? in_bound : in_model).push_back(step);
  }
  double modelled = 0;
  double unexplained = 0;
  for (const WrongRow& wrong : rows) {
    Roundings roundings = variants_of(in_model, wrong.row).front();
    roundings.over_columns = roundings.over_keys = fp8_sum;
    const PlainRow model = plain_row(wrong.row, roundings);
    const PlainRow exact = plain_row(wrong.row);
    const OwnedAnswer answer = wrong.call->answer(in_bound, wrong.row.id);
    for (std::size_t c = 0; c < wrong.got.size(); ++c) {
      const Element& element = answer.out[c];
      modelled += std::pow(model.out[c] - exact.out[c], 2);
      unexplained += std::pow(std::max(std::abs(wrong.got[c] - element.value) - element.bound, 0.0), 2);
    }
  }
  return unexplained <= kMargin * kMargin * modelled;
}

bool is_fp8_step(const Change& change) {
  return EnumSet{Step::fp8_q, Step::fp8_weights, Step::fp8_sums, Step::descaled_kv}.has(
      *from_name<Step>(change.fault->name));
}

/// Rounding also loses keys, but only those whose weights are tiny.
bool has_lost_heavy_keys(const WrongRow& wrong) {
  constexpr double kTinyWeight = 0x1p-8;
  RowUnderTest row = wrong.row;
  row.hidden = likeliest_lost_keys(wrong.row, wrong.got);
  if (row.hidden.empty() || !is_admitted(row, wrong.got, Correlation::ignored)) return false;
  const std::vector<double> scores = plain_row(wrong.row).scores;
  const auto lost = std::span(scores).subspan(row.hidden.begin - row.rule.keys.begin, row.hidden.size());
  return std::exp(std::ranges::max(lost) - std::ranges::max(scores)) > kTinyWeight;
}

}  // namespace

std::vector<Found> reproducing(std::vector<Found> candidates, std::span<const JudgedCall> calls) {
  const std::vector<WrongRow> rows = candidates.empty() ? std::vector<WrongRow>{} : worst_rows_of(calls);
  if (rows.empty()) return {};
  std::multimap<double, Found> exact;
  std::vector<Found> others;
  for (Found& candidate : candidates) {
    const Hypothesis& steps = candidate.hypothesis;
    const double left = variants_of(steps, rows.front().row).empty() ? 1 : share_left_by(steps, rows);
    const auto may_escape = [&](const Change& step) { return may_escape_models(step, rows); };
    // Some pair of steps allows errors of almost any size, but FP8 kernels do take several together.
    const bool is_usual = steps.size() == 1 || std::ranges::all_of(steps, is_fp8_step);
    if (left <= (candidate.leaves_most_unjudged ? kUnexplainedIfUnjudged : kUnexplainedShare)) {
      exact.emplace(left, std::move(candidate));
    } else if (!candidate.leaves_most_unjudged && is_usual && std::ranges::any_of(steps, may_escape)) {
      others.push_back(std::move(candidate));
    }
  }
  std::vector<Found> kept;
  for (auto& [left, found] : exact) {
    if (left <= kWorseThanBest * exact.begin()->first) kept.push_back(std::move(found));
  }
  std::int64_t keys = 0;
  for (const WrongRow& wrong : rows) keys += wrong.row.rule.keys.size();
  if ((!kept.empty() && keys >= kDecisiveKeys) || others.empty() || has_lost_heavy_keys(rows.front()))
    return kept;
  for (Found& found : others) {
    found.fits_only_in_size = true;
    if (is_plausible_under(found.hypothesis, rows) && are_fp8_sums_coarse_enough(found.hypothesis, rows))
      kept.push_back(std::move(found));
  }
  return kept;
}

}  // namespace attnfuzz::oracle
