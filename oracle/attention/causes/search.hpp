// Searches for the hypotheses under which a kernel's outputs would be correct.
#pragma once

#include "oracle/attention/causes/fitting_rows.hpp"
#include "oracle/attention/causes/found.hpp"

namespace attnfuzz::oracle {

class Search {
 public:
  /// The first call must have a wrong row.
  Search(std::span<const JudgedCall> calls, std::span<const FaultModel> faults);

  enum class Depth { singles, pairs };
  /// Returns the single faults and pairs that match every row, simplest first. It leaves out arithmetic.
  std::vector<Found> causes(Depth depth = Depth::pairs);

  // nearest() and looser() are fallbacks for when causes() finds nothing.
  struct Near {
    Found found;
    double explained = 0;  ///< The share of the squared error that the hypothesis removes.
  };
  std::optional<Near> nearest();
  /// Returns the single steps of coarser arithmetic that match every row and reproduce the errors or, if none
  /// does, the pairs.
  std::vector<Found> looser();

 private:
  struct Trial {
    Hypothesis hypothesis;
    double loss = 0;
  };

  void try_singles();
  void try_pairs();
  void refit_factors();
  void step_through_pairs();
  /// Returns the loss that remains.
  double take_turns(Hypothesis& pair, std::size_t first);
  Hypothesis fitted_pair(const Hypothesis& base, const FaultModel& fault);
  void settle(Hypothesis hypothesis);
  bool is_underdetermined(const Hypothesis& hypothesis, std::int64_t weights) const;
  bool is_convincing(const Hypothesis& hypothesis, const Residual& left) const;
  bool has_part_that_fits(const Hypothesis& pair);
  /// Checks every row. A row that refutes the hypothesis joins the fitting rows, and nothing is returned.
  std::optional<Residual> verify(const Hypothesis& hypothesis);
  bool fits_samples(const Hypothesis& hypothesis);
  std::pair<double, double> range_of(const Hypothesis& hypothesis, std::size_t which);
  bool has_same_effect(const Hypothesis& a, const Hypothesis& b) const;
  bool repeats(const Found& later, const Found& earlier) const;

  std::span<const JudgedCall> calls_;
  std::span<const FaultModel> faults_;
  FittingRows fitting_;
  Residual as_meant_;
  std::vector<Trial> singles_;
  std::vector<Trial> pairs_;
  std::vector<Found> found_;
};

}  // namespace attnfuzz::oracle
