// Decides whether a variant of a finding's case has the same fault.
//
// A slight numerical fault shows only with some values, so one pass proves little. The test first learns
// which values reveal the fault in the finding's own case, and believes a pass only if those values pass too.
#pragma once

#include "harness/worker/worker.hpp"
#include "problem/result/result.hpp"
#include "properties/run_scale.hpp"

namespace attnfuzz {

class FaultTest {
 public:
  enum class Answer { fails, passes, unknown };
  enum class Care { quick, thorough };

  /// The finding must outlive the test.
  FaultTest(Worker& worker, const Finding& finding);

  /// Whether the case is valid, affordable, and no further outside the contract than the finding's.
  bool can_run(const Worker& worker, const Case& c) const;
  /// Adds the cost of its runs to `spent`, where 1 is a fair amount for one question about the fault.
  /// Also returns the case that gave the answer, which may have other values than `c`.
  std::pair<Answer, Case> ask(Worker& worker, const Case& c, Care care, double& spent) const;
  /// Whether most seeds hide the fault, so that a pass takes many runs to establish.
  bool is_rare() const;
  /// Whether some other seed of the same values hides the fault.
  bool depends_on_luck() const { return depends_on_luck_; }
  /// The work that costs 1.
  std::int64_t most_work() const;

 private:
  Answer answer_to(Worker& worker, const Case& c, double& spent) const;
  bool fails_with_other_seeds(Worker& worker, const Case& c, double& spent) const;
  Case with_seed(const Case& c, const std::vector<Case>& revealing, int step) const;
  int count_seeds_for_a_pass(Worker& worker, const std::vector<Case>& revealing) const;

  const Finding& finding_;
  RunScale scale_;
  Violation outside_;
  std::vector<std::size_t> revealing_;  ///< The useful ones of revealing_values_for(), with the best first.
  bool depends_on_luck_ = false;        ///< The finding's own values fail only with some seeds.
  int seeds_for_a_pass_ = 0;
};

}  // namespace attnfuzz
