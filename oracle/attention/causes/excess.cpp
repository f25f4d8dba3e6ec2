#include "oracle/attention/causes/excess.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "oracle/attention/causes/fitting_rows.hpp"
#include "oracle/attention/causes/found.hpp"
#include "oracle/attention/causes/lost_keys.hpp"
#include "oracle/attention/causes/rounding_models.hpp"
#include "oracle/attention/causes/where.hpp"
#include "oracle/attention/statistical/row_test.hpp"

namespace attnfuzz::oracle {
namespace {

/// A hypothesis must make this many of the failing rows pass.
constexpr std::int64_t kConfirmingRows = 4;
constexpr std::size_t kMostCauses = 3;

class ExcessSearch {
 public:
  ExcessSearch(const JudgedCall& call, const RowId& first)
      : call_(call), evidence_(call.evidence()), faults_(fault_models_for(evidence_)), rows_{first} {
    std::vector<RowId> failing;
    for (std::int64_t index = 0; index < std::ssize(call.ratios()); ++index) {
      if (call.ratios()[index] > 1 && call.id_at(index) != first) failing.push_back(call.id_at(index));
    }
    const std::int64_t more = std::min(kConfirmingRows - 1, std::ssize(failing));
    for (std::int64_t n = 1; n <= more; ++n) {
      // The screen alone also flags some correct rows, so keep only those that fail the full test.
      const RowId id = failing[n * std::ssize(failing) / more - 1];
      const auto allowance = allowance_for(stated_row(evidence_.problem, id), Correlation::measured);
      if (allowance && !allowance->admits(got(id))) rows_.push_back(id);
    }
  }

  std::vector<Cause> causes() const {
    std::vector<Cause> causes;
    if (auto cause = common_factor()) causes.push_back(*std::move(cause));
    FittingRows fitting({&call_, 1});
    for (const FaultModel& fault : faults_) {
      if (fault.aspect == Aspect::arithmetic || fault.number == Number::offset ||
          causes.size() == kMostCauses)
        continue;
      Hypothesis hypothesis{{&fault}};
      fitting.fit(hypothesis, 0);
      if (fitting.loss(hypothesis) < fitting.loss({}) && fits(hypothesis, Correlation::ignored))
        causes.push_back(cause_of({hypothesis}));
    }
    if (causes.empty()) {
      if (auto cause = lost_keys()) causes.push_back(*std::move(cause));
    }
    return causes;
  }

  std::vector<Cause> looser_steps() const {
    std::vector<Found> allowing;
    for (const FaultModel& fault : faults_) {
      const Hypothesis hypothesis{{&fault}};
      if (fault.aspect == Aspect::arithmetic && fits(hypothesis, Correlation::measured))
        allowing.push_back({hypothesis});
    }
    std::vector<Cause> steps;
    for (const Found& found : reproducing(std::move(allowing), {&call_, 1})) steps.push_back(cause_of(found));
    return steps;
  }

 private:
  std::vector<double> got(const RowId& id) const {
    return output_row(evidence_.problem, evidence_.outputs, id);
  }

  /// Whether the output passes and zeros would not. A hypothesis under which zeros pass explains nothing.
  static bool passes(const RowUnderTest& row, std::span<const double> output, Correlation correlation) {
    const std::optional<Allowance> allowance = allowance_for(row, correlation);
    return allowance && allowance->admits(output) && !allowance->admits(std::vector<double>(output.size()));
  }

  bool fits(const Hypothesis& hypothesis, Correlation correlation, KeyRange hidden = {}) const {
    const CallUnderHypothesis assumed = call_.under(hypothesis);
    return std::ranges::all_of(rows_, [&](const RowId& id) {
      const RowUnderTest row{assumed.semantics(), assumed.request(id.request), id, assumed.rule(id), hidden};
      return passes(row, got(id), Correlation::ignored) ||
             (correlation == Correlation::measured && passes(row, got(id), correlation));
    });
  }

  std::optional<Cause> common_factor() const {
    const std::vector<double> first = got(rows_.front());
    const OwnedAnswer answer = call_.answer({}, rows_.front());
    double products = 0;
    double squares = 0;
    for (std::size_t c = 0; c < first.size(); ++c) {
      products += first[c] * answer.out[c].value;
      squares += answer.out[c].value * answer.out[c].value;
    }
    const double factor = products / squares;
    const bool fit = std::ranges::all_of(rows_, [&](const RowId& id) {
      std::vector<double> output = got(id);
      if (factor == 0) return std::ranges::count(output, 0.0) == std::ssize(output);
      for (double& element : output) element /= factor;
      return passes(stated_row(evidence_.problem, id), output, Correlation::ignored);
    });
    if (!fit) return std::nullopt;
    return Cause{{{"output_factor", Departure::Fit{factor, factor, factor}}},
                 factor == 0 ? "the failing rows are all zeros"
                             : fmt::format("the failing rows are {:.3g} times their exact values", factor)};
  }

  std::optional<Cause> lost_keys() const {
    const RowId& id = rows_.front();
    const KeyRange keys = likeliest_lost_keys(stated_row(evidence_.problem, id), got(id));
    if (keys.empty() || !fits({}, Correlation::ignored, keys)) return std::nullopt;
    const auto first = static_cast<double>(keys.begin);
    const auto last = static_cast<double>(keys.end - 1);
    return Cause{{{"first_lost_key", Departure::Fit{first, first, first}},
                  {"last_lost_key", Departure::Fit{last, last, last}}},
                 keys.size() == 1
                     ? fmt::format("key {} is left out", keys.begin)
                     : fmt::format("keys {} to {}, or nearly those, are left out", keys.begin, keys.end - 1)};
  }

  const JudgedCall& call_;
  const Evidence& evidence_;
  std::vector<FaultModel> faults_;
  std::vector<RowId> rows_;
};

}  // namespace

Explanation explain_excess(JudgedCall& call, int threads) {
  const Evidence& evidence = call.evidence();
  const auto mismatch = judge(evidence.problem, evidence.outputs, {.threads = threads}).mismatch;
  if (!mismatch || !mismatch->excess) return {};
  const RowId first{mismatch->request, mismatch->row, mismatch->head};
  call.blame_rows_like(first, mismatch->excess->error / mismatch->excess->limit);

  const ExcessSearch search(call, first);
  Explanation explanation{.causes = search.causes(), .where = where_errors_lie(call, false)};
  if (explanation.causes.empty()) explanation.consistent_with = search.looser_steps();
  return explanation;
}

}  // namespace attnfuzz::oracle
