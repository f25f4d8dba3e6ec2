#include "oracle/attention/causes/fitting_rows.hpp"

#include <numeric>

namespace attnfuzz::oracle {
namespace {

constexpr std::int64_t kMostRows = 40;

/// The initial number of rows lies between these limits, and is as large as kKeyBudget keys allow.
constexpr std::int64_t kFewestAtFirst = 3;
constexpr std::int64_t kMostAtFirst = 10;
constexpr std::int64_t kKeyBudget = 1 << 15;

/// A fitted factor lies between 2 to this power and its inverse.
constexpr int kOctaves = 8;

double least_of(const Hypothesis& hypothesis, std::size_t which) {
  const FaultModel& fault = *hypothesis[which].fault;
  return fault.least - (fault.number == Number::window ? mask_shift_of(hypothesis) : 0);
}

/// A parameter of 0 normally changes nothing. The exception is a left window in a call that has none.
bool is_allowed(const Hypothesis& hypothesis, std::size_t which, double value) {
  return value >= least_of(hypothesis, which) && (value != 0 || hypothesis[which].fault->least == 0);
}

/// The n-th of `count` indices to sample: the last, the first, and then an evenly spreading sequence.
std::int64_t spread(std::int64_t n, std::int64_t count) {
  constexpr double kGoldenRatio = 0.6180339887498949;
  if (n < 2) return n == 0 ? count - 1 : 0;
  return static_cast<std::int64_t>(std::fmod(static_cast<double>(n - 1) * kGoldenRatio, 1) *
                                   static_cast<double>(count));
}

/// The n-th sample of a call's wrong rows, or of its correct ones.
std::optional<RowId> pick(const JudgedCall& call, bool wrong, std::int64_t n) {
  const auto wanted = [&](float ratio) { return wrong ? ratio > 1 : ratio >= 0 && ratio <= 1; };
  const std::span<const float> ratios = call.ratios();
  const std::int64_t count = std::count_if(ratios.begin(), ratios.end(), wanted);
  std::int64_t skip = count > kMostAtFirst ? spread(n, count) : n;
  for (std::int64_t index = 0; index < std::ssize(ratios); ++index) {
    if (wanted(ratios[index]) && skip-- == 0) return call.id_at(index);
  }
  return std::nullopt;
}

}  // namespace

FittingRows::FittingRows(std::span<const JudgedCall> calls) {
  const auto take = [&](const JudgedCall& call, bool wrong, std::int64_t n) {
    const std::optional<RowId> id = pick(call, wrong, n);
    const auto same = [&](const CachedRow& one) { return &one.call() == &call && one.id() == id; };
    if (id && std::none_of(rows_.begin(), rows_.end(), same)) rows_.emplace_back(call, *id, Hypothesis{});
  };
  const auto has_room = [&] {
    const std::int64_t count = std::ssize(rows_);
    return count < kFewestAtFirst || (count < kMostAtFirst - 2 && keys() < kKeyBudget);
  };
  for (std::int64_t n = 0; n < kMostAtFirst; ++n) {
    for (const JudgedCall& call : calls) {
      if (has_room()) take(call, true, n);
    }
  }
  for (std::int64_t n = 0; n < (keys() < kKeyBudget ? 2 : 1); ++n) take(calls.front(), false, n);
}

bool FittingRows::add(const JudgedCall& call, const RowId& id, const Hypothesis& hypothesis) {
  if (std::ssize(rows_) >= kMostRows) return false;
  rows_.emplace_back(call, id, hypothesis);
  return true;
}

bool FittingRows::fits(const Hypothesis& hypothesis) {
  return std::all_of(rows_.begin(), rows_.end(), [&](CachedRow& one) { return one.test(hypothesis).fits; });
}

double FittingRows::loss(const Hypothesis& hypothesis) {
  // The loss is quadratic for errors under a few percent, then logarithmic, so a second fault weighs little.
  constexpr double kGross = 1e-3;
  double sum = 1e-30;
  for (CachedRow& row : rows_) sum += std::log1p(row.test(hypothesis).miss / kGross);
  return std::log(sum);
}

std::int64_t FittingRows::keys() const {
  std::int64_t sum = 0;
  for (const CachedRow& row : rows_) sum += row.request().kv_len + 1;
  return sum;
}

double FittingRows::reach() const {
  std::int64_t most = 1;
  for (const CachedRow& row : rows_) most = std::max(most, row.request().kv_len + row.request().q_len);
  return static_cast<double>(most);
}

void FittingRows::fit(Hypothesis& hypothesis, std::size_t which) {
  switch (hypothesis[which].fault->number) {
    case Number::none: return;
    case Number::edge:
    case Number::window:
      sweep(
          hypothesis, [&](Hypothesis& moved, double value) { moved[which].value = value; },
          rising_values(hypothesis, which));
      return;
    case Number::position:
    case Number::factor: return search(hypothesis, which);
    case Number::offset: return fit_offset(hypothesis, which);
  }
}

void FittingRows::fit_band(Hypothesis& pair) {
  const std::size_t window = pair[0].fault->number == Number::window ? 0 : 1;
  const std::size_t edge = 1 - window;
  const Options& meant = rows_.front().call().evidence().problem.semantics.options;
  const double stated = 1 + pair[window].fault->origin + (meant.causal ? 0 : std::max(meant.window_right, 0));
  double least = kInfinity;
  for (std::int64_t width = 1; static_cast<double>(width) < reach(); width += (width + 1) / 2) {
    const auto place = [&](Hypothesis& hypothesis, double value) {
      hypothesis[edge].value = value;
      hypothesis[window].value = static_cast<double>(width) - stated - value;
    };
    Hypothesis band = pair;
    std::vector<double> values = rising_values(band, edge);
    std::erase_if(values, [&](double value) {
      place(band, value);
      return !is_allowed(band, window, band[window].value);
    });
    const double at_best = sweep(band, place, values);
    if (at_best < least) std::tie(pair, least) = std::pair(band, at_best);
  }
}

std::vector<double> FittingRows::rising_values(const Hypothesis& hypothesis, std::size_t which) const {
  const FaultModel& fault = *hypothesis[which].fault;
  const auto low = static_cast<std::int64_t>(std::max(least_of(hypothesis, which), -fault.origin - reach()));
  const auto high =
      static_cast<std::int64_t>(std::max(reach() - fault.origin, least_of(hypothesis, which) + 1));
  std::vector<double> values(high - low + 1);
  std::iota(values.begin(), values.end(), static_cast<double>(low));
  std::erase_if(values, [&](double value) { return !is_allowed(hypothesis, which, value); });
  if (fault.number == Number::window) std::reverse(values.begin(), values.end());
  return values;
}

double FittingRows::sweep(Hypothesis& hypothesis, const CachedRow::Placing& place,
                          std::span<const double> values) {
  std::vector<double> losses(values.size());
  for (CachedRow& row : rows_) row.sweep(hypothesis, place, values, losses);
  std::pair best{kInfinity, kInfinity};
  for (std::size_t n = 0; n < values.size(); ++n) {
    const std::pair merit{losses[n], std::abs(values[n])};
    if (!(merit < best)) continue;
    best = merit;
    place(hypothesis, values[n]);
  }
  return best.first;
}

void FittingRows::fit_finely(Hypothesis& hypothesis, std::size_t which) {
  constexpr double kStep = 1.0 / 32;
  std::vector<double> grid;
  for (int n = -128; n <= 128; ++n) grid.push_back(n * kStep);
  search_from(hypothesis, which, grid, kStep);
}

void FittingRows::search(Hypothesis& hypothesis, std::size_t which) {
  const bool whole = hypothesis[which].fault->is_whole();
  std::vector<double> grid =
      whole ? std::vector<double>{3, -3, 5, -5, 6, -6, 12, -12} : std::vector<double>{0};
  for (int n = 0; n < (whole ? std::ilogb(reach()) + 2 : kOctaves); ++n) {
    const double x = whole ? std::exp2(n) : n + 1;
    grid.insert(grid.end(), {x, -x});
  }
  search_from(hypothesis, which, grid, 1);
}

/// Refines the grid's best point by golden-section search. A factor's grid holds its log2, `step` apart.
void FittingRows::search_from(Hypothesis& hypothesis, std::size_t which, std::span<const double> grid,
                              double step) {
  const bool whole = hypothesis[which].fault->is_whole();
  const auto loss_at = [&](double x) {
    hypothesis[which].value = whole ? x : std::exp2(x);
    // Any change to the scores also shifts the log-sum-exp, so a paired offset must be fitted again.
    if (hypothesis.back().fault->number == Number::offset) fit_offset(hypothesis, hypothesis.size() - 1);
    return whole && x == 0 ? kInfinity : loss(hypothesis);
  };
  double best = grid[0];
  double least = kInfinity;
  for (const double x : grid) {
    const double value = loss_at(x);
    if (value < least) std::tie(best, least) = std::pair(x, value);
  }
  const double span = whole ? std::abs(best) : step;
  std::array ends{best - span, best + span};
  std::array at_ends{kInfinity, kInfinity};
  const auto is_settled = [&] {
    const double gap = std::max(best - ends[0], ends[1] - best);
    return whole ? gap <= 1 : gap < 0x1p-26 || std::max(at_ends[0], at_ends[1]) < least + 0.002;
  };
  while (!is_settled()) {
    const std::size_t side = ends[1] - best > best - ends[0] ? 1 : 0;
    const double move = 0.382 * (ends.at(side) - best);
    const double x = best + (whole ? std::round(move) : move);
    const double value = loss_at(x);
    if (value < least) {
      ends.at(1 - side) = best;
      at_ends.at(1 - side) = least;
      std::tie(best, least) = std::pair(x, value);
    } else {
      ends.at(side) = x;
      at_ends.at(side) = value;
    }
  }
  loss_at(best);
}

void FittingRows::fit_offset(Hypothesis& hypothesis, std::size_t which) {
  hypothesis[which].value = 0;
  std::vector<double> errors;
  for (CachedRow& row : rows_) {
    if (const double error = row.test(hypothesis).lse_error; std::isfinite(error)) errors.push_back(error);
  }
  std::sort(errors.begin(), errors.end());
  if (!errors.empty()) hypothesis[which].value = errors[errors.size() / 2];
}

double FittingRows::furthest(Hypothesis hypothesis, std::size_t which, int direction) {
  const FaultModel& fault = *hypothesis[which].fault;
  const double start = hypothesis[which].value;
  const double unit = fault.is_whole() ? 1 : fault.number == Number::factor ? start * 0x1p-20 : 0x1p-20;
  const auto fits_at = [&](double steps) {
    hypothesis[which].value = start + direction * steps * unit;
    return hypothesis[which].value >= least_of(hypothesis, which) && fits(hypothesis);
  };
  double good = 0;
  double bad = 1;
  while (fits_at(bad)) {
    good = bad;
    bad *= 2;
    if (good > (fault.is_whole() ? 2 * reach() : 0x1p30)) return direction * kInfinity;
  }
  while (bad - good > (fault.is_whole() ? 1 : bad / 64) && bad > 1) {
    const double middle = fault.is_whole() ? std::floor((good + bad) / 2) : (good + bad) / 2;
    (fits_at(middle) ? good : bad) = middle;
  }
  return start + direction * good * unit;
}

}  // namespace attnfuzz::oracle
