#include "driver/triage/boundary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <set>

namespace attnfuzz {
namespace {

using Answer = FaultTest::Answer;
using Care = FaultTest::Care;

/// However costly the case is, this many values are tried.
constexpr std::size_t kFewestValues = 1;
/// In the units of FaultTest::ask(), the search stops trying new values, and then stops bisecting, at these
/// costs.
constexpr double kExploringCost = 1;
constexpr double kBisectingCost = 4;
/// The lower end of a length gets this many steps beyond that.
constexpr int kStepsForAnyLength = 3;
/// A subject that compiles is charged this much for each new configuration.
constexpr double kCompilingCost = 0.5;
constexpr std::int64_t kLongestPeriod = 1024;
/// These are the usual sizes of tiles and splits, with the likeliest first.
constexpr std::array kPeriods{2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 48, 80, 96, 112, 144, 160, 176, 192};
/// A variant may have this many times the work of the case, or else a quarter of what one question may cost.
constexpr std::int64_t kMostGrowth = 5;

/// Returns the number strictly between the two that has the most trailing zeros. Kernels' thresholds are
/// round.
std::int64_t roundest_between(std::int64_t low, std::int64_t high) {
  const auto differing = static_cast<std::uint64_t>(low ^ (high - 1));
  const auto unit = static_cast<std::int64_t>(std::bit_floor(differing));
  return (high - 1) / unit * unit;
}

class BoundarySearch {
 public:
  BoundarySearch(Worker& worker, const FaultTest& test, const Dimension& dimension)
      : worker_(worker), test_(test), dimension_(dimension), own_(dimension.at(dimension.value)) {
    fails_[dimension.value] = true;
    compiled_.insert(configurations_of(own_));
  }

  std::optional<FoundBoundary> run() {
    for (const std::int64_t other : dimension_.others) {
      const bool may_go_on = fails_.size() <= kFewestValues || spent_ < kExploringCost;
      if (may_go_on) try_value(dimension_.nearest(other), Care::quick);
      is_complete_ = is_complete_ && may_go_on;
    }
    if (fails_.size() == 1) return std::nullopt;
    if (dimension_.kind == Dimension::Kind::choice) {
      for (const std::int64_t value : values_that(false)) try_value(value, Care::thorough);
    } else {
      for (const int direction : {-1, 1}) settle_end(direction);
    }
    // The report would say that the fault does not depend on the dimension.
    if (is_undecided_ && values_that(false).empty()) return std::nullopt;
    if (dimension_.kind == Dimension::Kind::length) find_period();
    FoundBoundary found{
        {dimension_.name, labels_of(values_that(true)), labels_of(values_that(false)), text()}};
    if (largest_failing_.first > dimension_.value) found.larger_failing = std::move(largest_failing_.second);
    return found;
  }

 private:
  /// A run of tried values that all fail, and the passing ones beside it.
  struct Run {
    std::int64_t first;
    std::int64_t last;
    std::optional<std::int64_t> below;
    std::optional<std::int64_t> above;
  };

  Answer try_value(std::int64_t value, Care care) {
    const auto known = fails_.find(value);
    if (known != fails_.end() && (known->second || care == Care::quick || confirmed_.contains(value)))
      return known->second ? Answer::fails : Answer::passes;
    const Case c = dimension_.at(value);
    if (!test_.can_run(worker_, c) ||
        work_of(c) > std::max(kMostGrowth * work_of(own_), test_.most_work() / 4) || is_another_kind(c))
      return Answer::unknown;
    if (worker_.subject().contract->compiles_slowly() && compiled_.insert(configurations_of(c)).second)
      spent_ += kCompilingCost;
    auto [answer, failing] = test_.ask(worker_, c, care, spent_);
    if (answer == Answer::fails && value > largest_failing_.first &&
        value <= std::max(2 * dimension_.value, kLongestPeriod))
      largest_failing_ = {value, std::move(failing)};
    is_undecided_ = is_undecided_ || (answer == Answer::unknown && test_.is_rare());
    if (answer != Answer::unknown) fails_[value] = answer == Answer::fails;
    if (care == Care::thorough) confirmed_.insert(value);
    return answer;
  }

  /// Such a case could fail, or pass, for another reason altogether.
  bool is_another_kind(const Case& c) const {
    const Features lost = features_used(own_) - features_used(c);
    return (features_used(c) - features_used(own_)).has(Feature::rows_without_keys) ||
           !(lost & kStageFeatures).empty();
  }

  Run own_run() const {
    auto first = fails_.find(dimension_.value);
    auto last = first;
    while (first != fails_.begin() && std::prev(first)->second) --first;
    while (std::next(last) != fails_.end() && std::next(last)->second) ++last;
    Run run{first->first, last->first};
    if (first != fails_.begin()) run.below = std::prev(first)->first;
    if (std::next(last) != fails_.end()) run.above = std::next(last)->first;
    return run;
  }

  /// Returns an allowed value between the two. Next to a round end, it is that end's neighbour.
  std::optional<std::int64_t> value_between(std::int64_t low, std::int64_t high) const {
    if (high - low < 2) return std::nullopt;
    const auto is_round = [&](std::int64_t end) {
      return end > 0 &&
             std::int64_t{1} << std::countr_zero(static_cast<std::uint64_t>(end)) >= 2 * (high - low) &&
             high - low > 8;
    };
    for (const std::int64_t wanted : {is_round(high) ? high - 1 : low, is_round(low) ? low + 1 : low,
                                      roundest_between(low, high), low + (high - low) / 2}) {
      if (const std::int64_t value = dimension_.nearest(wanted); value > low && value < high) return value;
    }
    return std::nullopt;
  }

  /// Bisects between the run's end and the nearest value that passes, and then makes sure that this value
  /// does pass.
  void settle_end(int direction) {
    // The length from which a huge case fails matters most, and shorter cases are cheaper.
    int spare_steps = direction < 0 && dimension_.kind == Dimension::Kind::length ? kStepsForAnyLength : 0;
    const auto may_step = [&] { return spent_ < kBisectingCost || spare_steps-- > 0; };
    for (bool is_open = true;;) {
      const Run run = own_run();
      const std::optional<std::int64_t> passing = direction < 0 ? run.below : run.above;
      if (!passing) {
        // The shrinker may have stopped short, or more revealing values may fail in a smaller case.
        const std::int64_t smaller = dimension_.nearest(run.first / 2);
        if (direction > 0 || smaller >= run.first || !may_step() ||
            try_value(smaller, Care::quick) == Answer::unknown)
          return;
        continue;
      }
      const auto middle =
          direction < 0 ? value_between(*passing, run.first) : value_between(run.last, *passing);
      if (is_open && middle && may_step()) {
        is_open = try_value(*middle, Care::quick) != Answer::unknown;
      } else if (try_value(*passing, Care::thorough) != Answer::fails) {
        return;
      }
    }
  }

  void find_period() {
    const Run run = own_run();
    if (!run.above || value_between(run.last, *run.above)) return;
    for (const std::int64_t period : kPeriods) {
      // A range that starts at 1 and never recurs is a threshold.
      const bool is_threshold = run.first == 1 && values_that(true).back() == run.last;
      if (spent_ >= kBisectingCost ||
          (is_threshold && !std::has_single_bit(static_cast<std::uint64_t>(period))))
        return;
      const auto is = [&](std::int64_t value, Answer answer) {
        return try_value(value, Care::quick) == answer;
      };
      if (period > *run.above - run.first && is(dimension_.value + period, Answer::fails) &&
          is(*run.above + period, Answer::passes) && is(dimension_.value + 2 * period, Answer::fails)) {
        period_ = period;
        return;
      }
    }
  }

  std::vector<std::int64_t> values_that(bool fail) const {
    std::vector<std::int64_t> values;
    for (const auto& [value, fails] : fails_) {
      if (fails == fail) values.push_back(value);
    }
    return values;
  }

  std::vector<std::string> labels_of(const std::vector<std::int64_t>& values) const {
    std::vector<std::string> labels(values.size());
    std::ranges::transform(values, labels.begin(), dimension_.label);
    return labels;
  }

  static std::string listed(const std::vector<std::string>& labels) {
    return labels.size() == 1
               ? labels.front()
               : fmt::format("{} or {}", fmt::join(labels.begin(), labels.end() - 1, ", "), labels.back());
  }

  std::string phrase(const std::vector<std::string>& labels) const {
    return dimension_.phrase(listed(labels), labels == std::vector<std::string>{"1"});
  }

  /// The values that fail, with runs joined, and the passing values beside them.
  std::pair<std::vector<std::string>, std::vector<std::string>> runs_and_neighbours() const {
    std::vector<std::string> runs;
    std::set<std::int64_t> neighbours;
    for (auto at = fails_.begin(); at != fails_.end(); ++at) {
      if (!at->second) continue;
      const auto first = at;
      while (std::next(at) != fails_.end() && std::next(at)->second) ++at;
      if (first != fails_.begin()) neighbours.insert(std::prev(first)->first);
      if (std::next(at) != fails_.end()) neighbours.insert(std::next(at)->first);
      runs.push_back(dimension_.label(first->first));
      if (std::next(first) == at) runs.push_back(dimension_.label(at->first));
      if (std::distance(first, at) > 1) runs.back() += " to " + dimension_.label(at->first);
    }
    return {runs, labels_of({neighbours.begin(), neighbours.end()})};
  }

  std::string text() const {
    const std::vector<std::int64_t> failing = values_that(true);
    if (failing.size() == fails_.size()) return "";
    const char* only = is_complete_ ? "only " : "";
    if (dimension_.kind == Dimension::Kind::choice)
      return fmt::format("fails {}with {}", only, phrase(labels_of(failing)));
    const Run run = own_run();
    const auto [runs, neighbours] = runs_and_neighbours();
    if (period_ > 0) {
      const std::string last = run.first == run.last ? "" : " to " + dimension_.label(run.last);
      return fmt::format("fails with {}, and again after every {} more; passes with {}",
                         phrase({dimension_.label(run.first) + last}), period_, dimension_.label(*run.above));
    }
    if (run.first == failing.front() && !run.above)
      return fmt::format("fails from {}; passes with {}", phrase({dimension_.label(run.first)}),
                         listed(neighbours));
    return fmt::format("fails {}with {}; passes with {}",
                       run.first == failing.front() && run.last == failing.back() ? only : "", phrase(runs),
                       listed(neighbours));
  }

  Worker& worker_;
  const FaultTest& test_;
  const Dimension& dimension_;
  Case own_;
  std::map<std::int64_t, bool> fails_;
  std::set<std::int64_t> confirmed_;
  std::set<std::vector<Configuration>> compiled_;
  std::pair<std::int64_t, Case> largest_failing_;
  bool is_complete_ = true;    ///< The budget allowed every value of the dimension's list to be tried.
  bool is_undecided_ = false;  ///< Some value did not fail, but that may have been luck.
  std::int64_t period_ = 0;
  double spent_ = 0;
};

}  // namespace

std::optional<FoundBoundary> find_boundary(Worker& worker, const FaultTest& test,
                                           const Dimension& dimension) {
  return BoundarySearch(worker, test, dimension).run();
}

}  // namespace attnfuzz
