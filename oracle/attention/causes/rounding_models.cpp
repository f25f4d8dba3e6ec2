#include "oracle/attention/causes/rounding_models.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numbers>

#include "oracle/attention/causes/lost_keys.hpp"
#include "oracle/attention/causes/plain_row.hpp"
#include "oracle/attention/statistical/row_test.hpp"
#include "support/stable_sort.hpp"

namespace attnfuzz::oracle {
namespace {

/// The models are compared on this many of the worst rows, or on as many as have this many keys in all.
constexpr std::size_t kModelledRows = 16;
constexpr std::int64_t kModelledKeys = 1 << 15;
/// A model may leave at most this share of the squared error. An unrelated model would add to it.
constexpr double kUnexplainedShare = 0.4;
/// A candidate is dropped if it leaves this many times as much as the best one.
constexpr double kWorseThanBest = 3;
/// With fewer keys than this, a model can fit by chance, so it does not rule out the steps without a model.
constexpr std::int64_t kDecisiveKeys = 32;

using Variants = std::vector<Roundings>;

Roundings::Rounding to_type(Dtype dtype) {
  return [dtype](double value) { return round_to(dtype, static_cast<float>(value)); };
}

/// Keeps `bits` fraction bits of an fp32 number.
Roundings::Rounding to_bits(unsigned bits, bool truncates) {
  return [=](double value) {
    const auto word = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    const unsigned shift = 23 - bits;
    return std::bit_cast<float>((truncates ? word >> shift : shift_to_nearest(word, shift)) << shift);
  };
}

/// A kernel may fold the scale into Q, with log2(e) if it uses exp2, and may round that factor first.
void add_scaled_q(const Roundings& base, double scale, const Roundings::Rounding& round, bool rounds_factor,
                  Variants& variants) {
  for (const double factor : {scale, scale * std::numbers::log2e}) {
    for (const double used : {factor, rounds_factor ? round(factor) : factor}) {
      Roundings& variant = variants.emplace_back(base);
      variant.q = round;
      variant.q_factor = used;
      variant.scale_error = used / factor;
    }
  }
  // PyTorch's plain attention gives Q and K the square root each.
  Roundings& both = variants.emplace_back(base);
  both.q = both.k = round;
  both.q_factor = both.k_factor = std::sqrt(std::abs(scale));
}

void add_narrow_operands(const Roundings& base, double scale, const Roundings::Rounding& round,
                         Variants& variants) {
  // The weights' roundings depend on the running maximum, so they can be reproduced only within one tile.
  for (const bool with_weights : {true, false}) {
    Roundings operands = base;
    operands.q = operands.k = operands.v = round;
    if (with_weights) operands.weight = round;
    variants.push_back(operands);
    add_scaled_q(operands, scale, round, false, variants);
  }
}

/// Returns the ways in which kernels take the step on top of `base`. There are none for a step whose errors
/// depend on the hardware or on the order of a sum.
Variants variants_of(Step step, const Roundings& base, const RowUnderTest& row) {
  const Setting setting = setting_of(row.semantics, row.request);
  const Roundings::Rounding to_q = to_type(setting.working(setting.q));
  const double scale = row.rule.scale != 0 ? row.rule.scale : 1;
  Variants variants;
  switch (step) {
    case Step::scaled_q: add_scaled_q(base, scale, to_q, true, variants); break;
    case Step::narrow_scores:
      variants.assign(3, base);
      variants[0].dot = variants[0].score = variants[1].dot = variants[2].score = to_q;
      break;
    case Step::tf32:
      for (const bool truncates : {true, false})
        add_narrow_operands(base, scale, to_bits(10, truncates), variants);
      break;
    case Step::bf16_operands: add_narrow_operands(base, scale, to_type(Dtype::bf16), variants); break;
    case Step::descaled_kv:
      variants.push_back(base);
      variants[0].k = variants[0].v = to_q;
      variants[0].descales_first = true;
      break;
    case Step::fp8_q:
      variants.push_back(base);
      variants[0].q = to_type(setting.k);
      add_scaled_q(base, scale, to_type(setting.k), false, variants);
      break;
    default: break;
  }
  return variants;
}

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

/// The variants of all the steps together, or none if some step has no exact model.
Variants variants_of(const Hypothesis& steps, const RowUnderTest& row) {
  Variants variants{Roundings{}};
  for (const Change& change : steps) {
    Variants combined;
    for (const Roundings& base : variants)
      std::ranges::move(variants_of(*from_name<Step>(change.fault->name), base, row),
                        std::back_inserter(combined));
    variants = std::move(combined);
  }
  return variants;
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
    if (variants_of(candidate.hypothesis, rows.front().row).empty()) {
      // Some pair of steps allows errors of almost any size, but FP8 kernels do take several together.
      if (candidate.hypothesis.size() == 1 || std::ranges::all_of(candidate.hypothesis, is_fp8_step))
        others.push_back(std::move(candidate));
    } else if (const double left = share_left_by(candidate.hypothesis, rows); left <= kUnexplainedShare) {
      exact.emplace(left, std::move(candidate));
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
    if (is_plausible_under(found.hypothesis, rows)) kept.push_back(std::move(found));
  }
  return kept;
}

}  // namespace attnfuzz::oracle
