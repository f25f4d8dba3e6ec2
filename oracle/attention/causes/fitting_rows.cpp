#include "oracle/attention/causes/fitting_rows.hpp"

#include <numeric>

namespace attnfuzz::oracle {
namespace {

constexpr std::int64_t kMostWitnesses = 40;

/// The initial number of rows lies between these limits, and is as large as kKeyBudget keys allow.
constexpr std::int64_t kFewestAtFirst = 3;
constexpr std::int64_t kMostAtFirst = 10;
constexpr std::int64_t kKeyBudget = 1 << 15;

/// A fitted factor lies between 2 to this power and its inverse.
constexpr int kOctaves = 8;

double least_of(const Hypothesis& reading, std::size_t which) {
  const FaultModel& slip = *reading[which].slip;
  return slip.least - (slip.number == Number::window ? mask_shift_of(reading) : 0);
}

/// A parameter of 0 normally changes nothing. The exception is a left window in a call that has none.
bool is_allowed(const Hypothesis& reading, std::size_t which, double value) {
  return value >= least_of(reading, which) && (value != 0 || reading[which].slip->least == 0);
}

/// The n-th of `count` indices to sample: the last, the first, and then an evenly spreading sequence.
std::int64_t spread(std::int64_t n, std::int64_t count) {
  constexpr double kGoldenRatio = 0.6180339887498949;
  if (n < 2) return n == 0 ? count - 1 : 0;
  return static_cast<std::int64_t>(std::fmod(static_cast<double>(n - 1) * kGoldenRatio, 1) *
                                   static_cast<double>(count));
}

/// The n-th sample of a call's wrong rows, or of its correct ones.
std::optional<RowId> pick(const JudgedCall& scene, bool wrong, std::int64_t n) {
  const auto wanted = [&](float ratio) { return wrong ? ratio > 1 : ratio >= 0 && ratio <= 1; };
  const std::span<const float> ratios = scene.ratios();
  const std::int64_t count = std::count_if(ratios.begin(), ratios.end(), wanted);
  std::int64_t skip = count > kMostAtFirst ? spread(n, count) : n;
  for (std::int64_t index = 0; index < std::ssize(ratios); ++index) {
    if (wanted(ratios[index]) && skip-- == 0) return scene.id_at(index);
  }
  return std::nullopt;
}

}  // namespace

FittingRows::FittingRows(std::span<const JudgedCall> scenes) {
  const auto take = [&](const JudgedCall& scene, bool wrong, std::int64_t n) {
    const std::optional<RowId> id = pick(scene, wrong, n);
    const auto same = [&](const CachedRow& one) { return &one.scene() == &scene && one.id() == id; };
    if (id && std::none_of(witnesses_.begin(), witnesses_.end(), same))
      witnesses_.emplace_back(scene, *id, Hypothesis{});
  };
  const auto has_room = [&] {
    const std::int64_t count = std::ssize(witnesses_);
    return count < kFewestAtFirst || (count < kMostAtFirst - 2 && keys() < kKeyBudget);
  };
  for (std::int64_t n = 0; n < kMostAtFirst; ++n) {
    for (const JudgedCall& scene : scenes) {
      if (has_room()) take(scene, true, n);
    }
  }
  for (std::int64_t n = 0; n < (keys() < kKeyBudget ? 2 : 1); ++n) take(scenes.front(), false, n);
}

bool FittingRows::add(const JudgedCall& scene, const RowId& id, const Hypothesis& reading) {
  if (std::ssize(witnesses_) >= kMostWitnesses) return false;
  witnesses_.emplace_back(scene, id, reading);
  return true;
}

bool FittingRows::fits(const Hypothesis& reading) {
  return std::all_of(witnesses_.begin(), witnesses_.end(),
                     [&](CachedRow& one) { return one.test(reading).fits; });
}

double FittingRows::loss(const Hypothesis& reading) {
  // The loss is quadratic for errors under a few percent, then logarithmic, so a second fault weighs little.
  constexpr double kGross = 1e-3;
  double sum = 1e-30;
  for (CachedRow& witness : witnesses_) sum += std::log1p(witness.test(reading).miss / kGross);
  return std::log(sum);
}

std::int64_t FittingRows::keys() const {
  std::int64_t sum = 0;
  for (const CachedRow& witness : witnesses_) sum += witness.request().kv_len + 1;
  return sum;
}

double FittingRows::reach() const {
  std::int64_t most = 1;
  for (const CachedRow& witness : witnesses_)
    most = std::max(most, witness.request().kv_len + witness.request().q_len);
  return static_cast<double>(most);
}

void FittingRows::fit(Hypothesis& reading, std::size_t which) {
  switch (reading[which].slip->number) {
    case Number::none: return;
    case Number::edge:
    case Number::window:
      sweep(
          reading, [&](Hypothesis& moved, double value) { moved[which].value = value; },
          rising_values(reading, which));
      return;
    case Number::position:
    case Number::factor: return search(reading, which);
    case Number::offset: return fit_offset(reading, which);
  }
}

void FittingRows::fit_band(Hypothesis& pair) {
  const std::size_t window = pair[0].slip->number == Number::window ? 0 : 1;
  const std::size_t edge = 1 - window;
  const Options& meant = witnesses_.front().scene().evidence().problem.semantics.options;
  const double stated = 1 + pair[window].slip->origin + (meant.causal ? 0 : std::max(meant.window_right, 0));
  double least = kInfinity;
  for (std::int64_t width = 1; static_cast<double>(width) < reach(); width += (width + 1) / 2) {
    const auto place = [&](Hypothesis& reading, double value) {
      reading[edge].value = value;
      reading[window].value = static_cast<double>(width) - stated - value;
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

std::vector<double> FittingRows::rising_values(const Hypothesis& reading, std::size_t which) const {
  const FaultModel& slip = *reading[which].slip;
  const auto low = static_cast<std::int64_t>(std::max(least_of(reading, which), -slip.origin - reach()));
  const auto high = static_cast<std::int64_t>(std::max(reach() - slip.origin, least_of(reading, which) + 1));
  std::vector<double> values(high - low + 1);
  std::iota(values.begin(), values.end(), static_cast<double>(low));
  std::erase_if(values, [&](double value) { return !is_allowed(reading, which, value); });
  if (slip.number == Number::window) std::reverse(values.begin(), values.end());
  return values;
}

double FittingRows::sweep(Hypothesis& reading, const CachedRow::Placing& place,
                          std::span<const double> values) {
  std::vector<double> losses(values.size());
  for (CachedRow& witness : witnesses_) witness.sweep(reading, place, values, losses);
  std::pair best{kInfinity, kInfinity};
  for (std::size_t n = 0; n < values.size(); ++n) {
    const std::pair merit{losses[n], std::abs(values[n])};
    if (!(merit < best)) continue;
    best = merit;
    place(reading, values[n]);
  }
  return best.first;
}

void FittingRows::fit_finely(Hypothesis& reading, std::size_t which) {
  constexpr double kStep = 1.0 / 32;
  std::vector<double> grid;
  for (int n = -128; n <= 128; ++n) grid.push_back(n * kStep);
  search_from(reading, which, grid, kStep);
}

void FittingRows::search(Hypothesis& reading, std::size_t which) {
  const bool whole = reading[which].slip->is_whole();
  std::vector<double> grid =
      whole ? std::vector<double>{3, -3, 5, -5, 6, -6, 12, -12} : std::vector<double>{0};
  for (int n = 0; n < (whole ? std::ilogb(reach()) + 2 : kOctaves); ++n) {
    const double x = whole ? std::exp2(n) : n + 1;
    grid.insert(grid.end(), {x, -x});
  }
  search_from(reading, which, grid, 1);
}

/// Refines the grid's best point by golden-section search. A factor's grid holds its log2, `step` apart.
void FittingRows::search_from(Hypothesis& reading, std::size_t which, std::span<const double> grid,
                              double step) {
  const bool whole = reading[which].slip->is_whole();
  const auto loss_at = [&](double x) {
    reading[which].value = whole ? x : std::exp2(x);
    // Any change to the scores also shifts the log-sum-exp, so a paired offset must be fitted again.
    if (reading.back().slip->number == Number::offset) fit_offset(reading, reading.size() - 1);
    return whole && x == 0 ? kInfinity : loss(reading);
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

void FittingRows::fit_offset(Hypothesis& reading, std::size_t which) {
  reading[which].value = 0;
  std::vector<double> errors;
  for (CachedRow& witness : witnesses_) {
    if (const double error = witness.test(reading).lse_error; std::isfinite(error)) errors.push_back(error);
  }
  std::sort(errors.begin(), errors.end());
  if (!errors.empty()) reading[which].value = errors[errors.size() / 2];
}

double FittingRows::furthest(Hypothesis reading, std::size_t which, int direction) {
  const FaultModel& slip = *reading[which].slip;
  const double start = reading[which].value;
  const double unit = slip.is_whole() ? 1 : slip.number == Number::factor ? start * 0x1p-20 : 0x1p-20;
  const auto fits_at = [&](double steps) {
    reading[which].value = start + direction * steps * unit;
    return reading[which].value >= least_of(reading, which) && fits(reading);
  };
  double good = 0;
  double bad = 1;
  while (fits_at(bad)) {
    good = bad;
    bad *= 2;
    if (good > (slip.is_whole() ? 2 * reach() : 0x1p30)) return direction * kInfinity;
  }
  while (bad - good > (slip.is_whole() ? 1 : bad / 64) && bad > 1) {
    const double middle = slip.is_whole() ? std::floor((good + bad) / 2) : (good + bad) / 2;
    (fits_at(middle) ? good : bad) = middle;
  }
  return start + direction * good * unit;
}

}  // namespace attnfuzz::oracle
