#include "oracle/attention/causes/search.hpp"

#include <algorithm>
#include <tuple>

#include "oracle/attention/causes/rounding_models.hpp"

namespace attnfuzz::oracle {
namespace {

/// The most times that a parameter is fitted again after a row has refuted it.
constexpr int kRefits = 5;
constexpr int kMostSteps = 32;

/// Parameters are fitted in pairs with as many of the closest single faults as this many keys allow.
constexpr std::int64_t kPairBudget = 1 << 18;
constexpr std::int64_t kFewestBases = 8;
/// The corresponding budget for fitting a factor on a fine grid.
constexpr std::int64_t kFineBudget = 1 << 14;
/// The budget of keys that limits how far step_through_pairs moves a parameter in each direction.
constexpr std::int64_t kSteppingBudget = 6000;
constexpr std::int64_t kMostStepsEachWay = 12;

/// A fitted factor or offset must match at least kFewestNumbers independent values. If a factor matches fewer
/// than kEnoughNumbers, it must also shrink the errors tenfold.
constexpr std::int64_t kFewestNumbers = 3;
constexpr std::int64_t kEnoughNumbers = 8;

/// nearest() considers this many of the closest single faults, and this many pairs.
constexpr std::size_t kShortlist = 3;
/// Its result may leave at most this share of the squared error, or of what a simpler candidate leaves.
constexpr double kNearShare = 1.0 / 3;

bool has_number(const Change& change) { return change.fault->number != Number::none; }
bool is_arithmetic(const FaultModel& fault) { return fault.aspect == Aspect::arithmetic; }

/// A mask shift is not paired with a right edge, since pairing it with a left window covers the same masks.
bool can_pair(const FaultModel& a, const FaultModel& b) {
  return a.aspect != b.aspect && !(a.is_mask_shift() && b.number == Number::edge && !b.is_length);
}

Hypothesis with(Hypothesis hypothesis, const Change& change) {
  const auto later = [&](const Change& other) { return other.fault > change.fault; };
  hypothesis.insert(std::find_if(hypothesis.begin(), hypothesis.end(), later), change);
  return hypothesis;
}

/// The hypothesis must have one or two changes.
std::size_t index_of(const Hypothesis& hypothesis, const FaultModel& fault) {
  return hypothesis[0].fault == &fault ? 0 : 1;
}

/// Ties are broken by the order of the fault models.
template <class T, class Key>
void sort_by(std::vector<T>& items, Key key) {
  const auto rank = [&](const T& item) {
    return std::tuple(key(item), item.hypothesis.front().fault, item.hypothesis.back().fault);
  };
  std::sort(items.begin(), items.end(), [&](const T& a, const T& b) { return rank(a) < rank(b); });
}

/// Ranks hypotheses. A parameter can match by chance, above all a factor, which can mimic other faults.
int complexity(const Hypothesis& hypothesis) {
  int sum = 0;
  for (const Change& change : hypothesis) {
    if (!has_number(change))
      sum += 10;
    else if (!change.fault->is_whole())
      sum += change.fault->number == Number::factor ? 27 : 14;
    else
      sum += std::abs(change.value) <= 2 ? 11 : 12;
  }
  return sum;
}

}  // namespace

Search::Search(std::span<const JudgedCall> calls, std::span<const FaultModel> faults)
    : calls_(calls), faults_(faults), fitting_(calls) {
  for (const JudgedCall& call : calls) as_meant_ += call.residual();
}

std::vector<Found> Search::causes(Depth depth) {
  try_singles();
  if (depth == Depth::pairs) {
    try_pairs();
    if (found_.empty()) refit_factors();
    if (found_.empty()) step_through_pairs();
  }
  sort_by(found_, [](const Found& found) { return std::pair(complexity(found.hypothesis), found.squares); });
  std::vector<Found> distinct;
  for (const Found& found : found_) {
    if (std::none_of(distinct.begin(), distinct.end(),
                     [&](const Found& earlier) { return repeats(found, earlier); }))
      distinct.push_back(found);
  }
  return distinct;
}

void Search::try_singles() {
  for (const bool numbered : {false, true}) {
    for (const FaultModel& fault : faults_) {
      if (is_arithmetic(fault) || (fault.number != Number::none) != numbered) continue;
      Hypothesis hypothesis{{&fault}};
      fitting_.fit(hypothesis, 0);
      settle(hypothesis);
      singles_.push_back({hypothesis});
    }
  }
  for (Trial& trial : singles_) trial.loss = fitting_.loss(trial.hypothesis);
  sort_by(singles_, [](const Trial& trial) { return trial.loss; });
}

void Search::try_pairs() {
  const bool explained = !found_.empty();
  const std::size_t bases = std::max(kFewestBases, kPairBudget / fitting_.keys());
  for (std::size_t i = 0; i < singles_.size(); ++i) {
    const Change& base = singles_[i].hypothesis.front();
    for (std::size_t j = 0; j < singles_.size(); ++j) {
      const Change& other = singles_[j].hypothesis.front();
      if (!can_pair(*base.fault, *other.fault) || !can_pair(*other.fault, *base.fault)) continue;
      const bool free = !base.fault->is_whole() || !other.fault->is_whole();
      if (has_number(other) ? i >= bases || (explained && free) : has_number(base) || j < i) continue;
      const Hypothesis pair = has_number(other) ? fitted_pair({base}, *other.fault) : with({base}, other);
      settle(pair);
      if (!explained && std::min(i, j) < kShortlist) pairs_.push_back({pair});
    }
  }
}

void Search::refit_factors() {
  const auto is_factor = [](const FaultModel& fault) { return fault.number == Number::factor; };
  const FaultModel& factor = *std::find_if(faults_.begin(), faults_.end(), is_factor);
  const auto refit = [&](const Hypothesis& base) {
    Hypothesis hypothesis = with(base, {&factor});
    fitting_.fit_finely(hypothesis, index_of(hypothesis, factor));
    settle(hypothesis);
  };
  const std::size_t bases = std::min<std::size_t>(singles_.size(), kFineBudget / fitting_.keys());
  if (bases > 0) refit({});
  for (const Trial& single : std::span(singles_).first(bases)) {
    const Change& base = single.hypothesis.front();
    if (!has_number(base) && can_pair(*base.fault, factor)) refit({base});
  }
}

/// Alternating fits can stall where neither parameter improves alone. This steps one parameter through its
/// small values, and fits the other at each step.
void Search::step_through_pairs() {
  const auto most = static_cast<int>(std::min(kMostStepsEachWay, kSteppingBudget / fitting_.keys()));
  for (const FaultModel& stepped : faults_) {
    for (const FaultModel& fitted : faults_) {
      if (stepped.number == Number::none || !stepped.is_whole() || stepped.is_length) continue;
      if (fitted.number == Number::none || fitted.number == Number::offset) continue;
      if (!can_pair(stepped, fitted) || !can_pair(fitted, stepped)) continue;
      for (int step = 1; step <= 2 * most; ++step) {
        const int value = step % 2 == 1 ? (step + 1) / 2 : -step / 2;
        if (value < stepped.least) continue;
        Hypothesis pair = with({{&stepped, static_cast<double>(value)}}, {&fitted});
        fitting_.fit(pair, index_of(pair, fitted));
        settle(pair);
      }
    }
  }
}

/// Each parameter was fitted while the other was wrong, so this refits them alternately while the loss falls.
double Search::take_turns(Hypothesis& pair, std::size_t first) {
  double loss = fitting_.loss(pair);
  for (std::size_t turn = 0; turn < kRefits && !fitting_.fits(pair); ++turn) {
    Hypothesis next = pair;
    fitting_.fit(next, (first + turn) % 2);
    const double next_loss = fitting_.loss(next);
    if (!(next_loss < loss - 0.01)) break;
    std::tie(pair, loss) = std::pair(next, next_loss);
  }
  return loss;
}

Hypothesis Search::fitted_pair(const Hypothesis& base, const FaultModel& fault) {
  Hypothesis pair = with(base, {&fault});
  const std::size_t added = index_of(pair, fault);
  fitting_.fit(pair, added);
  if (!has_number(base.front())) return pair;
  double loss = take_turns(pair, 1 - added);
  // While one edge of a band is far off, the extra keys swamp the other edge, so fit both together.
  if (fault.number == Number::window && base.front().fault->number == Number::edge && !fitting_.fits(pair)) {
    Hypothesis band = pair;
    fitting_.fit_band(band);
    for (const std::size_t first : {0, 1}) {
      Hypothesis next = band;
      const double next_loss = take_turns(next, first);
      if (next_loss < loss) std::tie(pair, loss) = std::pair(next, next_loss);
    }
  }
  // A position and a factor can offset each other so well that neither improves alone, so move both.
  if (pair[0].fault->number != Number::factor || pair[1].fault->number != Number::position) return pair;
  for (const int direction : {-1, 1}) {
    for (int steps = 0; steps < kMostSteps && !fitting_.fits(pair); ++steps) {
      Hypothesis next = pair;
      next[1].value += next[1].value == -direction ? 2 * direction : direction;
      fitting_.fit(next, 0);
      const double next_loss = fitting_.loss(next);
      if (!(next_loss < loss - 0.01)) break;
      std::tie(pair, loss) = std::pair(next, next_loss);
    }
  }
  return pair;
}

void Search::settle(Hypothesis hypothesis) {
  const bool numbered = std::any_of(hypothesis.begin(), hypothesis.end(), has_number);
  for (int refits = 0; refits <= (numbered ? kRefits : 0); ++refits) {
    for (std::size_t i = 0; i < hypothesis.size() && refits > 0; ++i) fitting_.fit(hypothesis, i);
    if (!fitting_.fits(hypothesis) || (hypothesis.size() > 1 && has_part_that_fits(hypothesis))) return;
    const auto same = [&](const Found& earlier) { return has_same_effect(earlier.hypothesis, hypothesis); };
    Found found{hypothesis};
    if (const auto twin = std::find_if(found_.begin(), found_.end(), same); twin != found_.end()) {
      found.squares = twin->squares;
    } else if (const std::optional<Residual> left = verify(hypothesis)) {
      if (!is_convincing(hypothesis, *left)) return;
      found.squares = left->squares;
    } else {
      continue;
    }
    for (std::size_t i = 0; i < hypothesis.size(); ++i) found.ranges.push_back(range_of(hypothesis, i));
    found_.push_back(std::move(found));
    return;
  }
}

/// Whether there are too few values to test a fitted factor or offset, which can match any one or two.
bool Search::is_underdetermined(const Hypothesis& hypothesis, std::int64_t weights) const {
  // Count weights over all rows, since the fitting rows may happen to have only one or two keys each.
  const auto has_enough = [&](const JudgedCall& call) { return call.has_free_weights(hypothesis, weights); };
  return std::any_of(hypothesis.begin(), hypothesis.end(), [&](const Change& change) {
    if (change.fault->number == Number::offset) return fitting_.rows() < kFewestNumbers;
    return change.fault->number == Number::factor && std::none_of(calls_.begin(), calls_.end(), has_enough);
  });
}

bool Search::is_convincing(const Hypothesis& hypothesis, const Residual& left) const {
  // A hypothesis that hides every key would match any kernel that writes zeros.
  if (left.telling == 0 || is_underdetermined(hypothesis, kFewestNumbers)) return false;
  // An unrelated hypothesis can nudge errors that barely exceed their bounds back inside them.
  if (is_underdetermined(hypothesis, kEnoughNumbers) && as_meant_.squares < 100 * left.squares) return false;
  // A fitted factor can also absorb the few wrong elements of a kernel that only rounds coarsely. A scale
  // that is really wrong accounts for much of the error in all elements.
  const auto is_factor = [](const Change& change) { return change.fault->number == Number::factor; };
  if (std::ranges::any_of(hypothesis, is_factor) && 4 * left.squares > 3 * as_meant_.squares) return false;
  return as_meant_.squares - left.squares >= as_meant_.wrong_squares / 2;
}

bool Search::has_part_that_fits(const Hypothesis& pair) {
  return std::any_of(pair.begin(), pair.end(), [&](const Change& part) {
    const auto covers = [&](const Found& found) {
      if (found.hypothesis.size() > 1 || found.hypothesis[0].fault != part.fault) return false;
      const auto [low, high] = found.ranges[0];
      return !has_number(part) || !part.fault->is_whole() || (low <= part.value && part.value <= high);
    };
    if (has_number(part) && std::none_of(found_.begin(), found_.end(), covers)) settle({part});
    return std::any_of(found_.begin(), found_.end(), covers);
  });
}

bool Search::fits_samples(const Hypothesis& hypothesis) {
  return std::all_of(calls_.begin(), calls_.end(), [&](const JudgedCall& call) {
    const Residual left = call.recheck(hypothesis, call.sample(), JudgedCall::Stop::at_first_wrong);
    if (left.first_wrong) fitting_.add(call, *left.first_wrong, hypothesis);
    return !left.first_wrong;
  });
}

std::optional<Residual> Search::verify(const Hypothesis& hypothesis) {
  if (!fits_samples(hypothesis)) return std::nullopt;
  Residual total;
  for (const JudgedCall& call : calls_) {
    total += call.recheck(hypothesis, call.evidence().problem.rows, JudgedCall::Stop::at_first_wrong);
    if (!total.first_wrong) continue;
    fitting_.add(call, *total.first_wrong, hypothesis);
    return std::nullopt;
  }
  return total;
}

std::pair<double, double> Search::range_of(const Hypothesis& hypothesis, std::size_t which) {
  const auto end = [&](int direction) {
    constexpr double kFar = 0x1p40;
    Hypothesis moved = hypothesis;
    double furthest = 0;
    for (int tries = 0; tries < 3; ++tries) {
      furthest = fitting_.furthest(hypothesis, which, direction);
      moved[which].value = std::clamp(furthest, -kFar, kFar);
      if (furthest == hypothesis[which].value || fits_samples(moved)) break;
    }
    return furthest;
  };
  if (!has_number(hypothesis[which])) return {};
  const double low = end(-1);
  return {low, end(1)};
}

bool Search::has_same_effect(const Hypothesis& a, const Hypothesis& b) const {
  return std::all_of(calls_.begin(), calls_.end(),
                     [&](const JudgedCall& call) { return call.has_same_effect(a, b); });
}

/// Whether `later` adds nothing to `earlier`, and so should be left out of the report.
bool Search::repeats(const Found& later, const Found& earlier) const {
  if (later.hypothesis.size() > 1 && has_same_effect(later.hypothesis, earlier.hypothesis)) return true;
  const auto in_earlier = [&](const Change& change) {
    return std::any_of(earlier.hypothesis.begin(), earlier.hypothesis.end(), [&](const Change& other) {
      return other.fault == change.fault ||
             (!change.fault->is_whole() && other.fault->aspect == change.fault->aspect);
    });
  };
  if (later.hypothesis.size() == earlier.hypothesis.size() &&
      std::all_of(later.hypothesis.begin(), later.hypothesis.end(), in_earlier))
    return true;
  for (std::size_t i = 0; i < later.hypothesis.size(); ++i) {
    // Drop a hypothesis whose edge or position is so far away that its exact value has no effect.
    const auto [low, high] = later.ranges[i];
    if ((std::isinf(low) || std::isinf(high)) && std::abs(later.hypothesis[i].value) > 2) return true;
  }
  return false;
}

std::optional<Search::Near> Search::nearest() {
  const bool only_lse = std::all_of(calls_.begin(), calls_.end(), [](const JudgedCall& call) {
    return call.residual().wrong == call.symptoms().lse;
  });
  const std::size_t output = only_lse ? 1 : 0;
  const auto on_samples = [&](const Hypothesis& hypothesis) {
    Residual sum;
    for (const JudgedCall& call : calls_)
      sum += call.recheck(hypothesis, call.sample(), JudgedCall::Stop::never);
    return sum;
  };
  const Residual meant = on_samples({});
  for (Trial& trial : pairs_) trial.loss = fitting_.loss(trial.hypothesis);
  sort_by(pairs_, [](const Trial& trial) { return trial.loss; });

  std::optional<Near> best;
  // A hypothesis must also be closer to the output than all zeros would be.
  double limit = std::min(meant.errors.at(output), meant.sizes.at(output)) * kNearShare;
  for (const std::vector<Trial>* trials : {&singles_, &pairs_}) {
    std::vector<Trial> shortlist(trials->begin(), trials->begin() + std::min(trials->size(), kShortlist));
    sort_by(shortlist,
            [](const Trial& trial) { return std::pair(complexity(trial.hypothesis), trial.loss); });
    for (const Trial& trial : shortlist) {
      if (is_underdetermined(trial.hypothesis, kEnoughNumbers)) continue;
      const std::array errors = on_samples(trial.hypothesis).errors;
      const double left = errors.at(output);
      // If only the log-sum-exp is wrong, reject a hypothesis that makes the output worse.
      if (!(left < limit && errors[0] <= 2 * meant.errors[0])) continue;
      best = {{trial.hypothesis}, 1 - left / meant.errors.at(output)};
      limit = left * kNearShare;
    }
  }
  return best;
}

std::vector<Found> Search::looser() {
  std::vector<Found> excusing;
  const auto consider = [&](const Hypothesis& hypothesis) {
    const std::optional<Residual> left = fitting_.fits(hypothesis) ? verify(hypothesis) : std::nullopt;
    if (!left) return;
    excusing.push_back({hypothesis, {}, left->squares});
    excusing.back().leaves_most_unjudged = 2 * left->judged < as_meant_.judged;
  };
  const auto steps = std::span(std::find_if(faults_.begin(), faults_.end(), is_arithmetic), faults_.end());
  for (const FaultModel& step : steps) consider({{&step}});
  excusing = reproducing(std::move(excusing), calls_);
  if (excusing.empty()) {
    for (std::size_t i = 0; i < steps.size(); ++i) {
      for (std::size_t j = 0; j < i; ++j) consider({{&steps[j]}, {&steps[i]}});
    }
    excusing = reproducing(std::move(excusing), calls_);
  }
  // Truncation is the likeliest step if nearly all errors point towards zero.
  const JudgedCall& call = calls_.front();
  if (10 * call.symptoms().too_small >= 9 * (call.residual().wrong - call.symptoms().lse)) {
    for (auto front = excusing.begin(), found = front; found != excusing.end(); ++found) {
      if (found->hypothesis.back().fault->name == name_of(Step::truncation))
        std::rotate(front++, found, found + 1);
    }
  }
  return excusing;
}

}  // namespace attnfuzz::oracle
