// Searches for the hypotheses under which a kernel's outputs would be correct.
#pragma once

#include "oracle/attention/causes/fitting_rows.hpp"
#include "oracle/attention/causes/found.hpp"

namespace attnfuzz::oracle {

class Search {
 public:
  /// The first call must have a wrong row.
  Search(std::span<const JudgedCall> scenes, std::span<const FaultModel> slips);

  /// Returns the single faults and pairs that match every row, simplest first. It leaves out arithmetic.
  std::vector<Found> causes();

  // nearest() and looser() are fallbacks for when causes() finds nothing.
  struct Near {
    Found found;
    double explained = 0;  ///< The share of the squared error that the hypothesis removes.
  };
  std::optional<Near> nearest();
  /// Returns the single steps of coarser arithmetic that match every row or, if none does, the pairs.
  std::vector<Found> looser();

 private:
  struct Trial {
    Hypothesis reading;
    double loss = 0;
  };

  void try_singles();
  void try_pairs();
  void refit_factors();
  void step_through_pairs();
  /// Returns the loss that remains.
  double take_turns(Hypothesis& pair, std::size_t first);
  Hypothesis fitted_pair(const Hypothesis& base, const FaultModel& slip);
  void settle(Hypothesis reading);
  bool is_underdetermined(const Hypothesis& reading, std::int64_t weights) const;
  bool is_convincing(const Hypothesis& reading, const Residual& left) const;
  bool has_part_that_fits(const Hypothesis& pair);
  /// Checks every row. A row that refutes the hypothesis joins the fitting rows, and nothing is returned.
  std::optional<Residual> verify(const Hypothesis& reading);
  bool fits_samples(const Hypothesis& reading);
  std::pair<double, double> range_of(const Hypothesis& reading, std::size_t which);
  bool has_same_effect(const Hypothesis& a, const Hypothesis& b) const;
  bool repeats(const Found& later, const Found& earlier) const;

  std::span<const JudgedCall> scenes_;
  std::span<const FaultModel> slips_;
  FittingRows panel_;
  Residual as_meant_;
  std::vector<Trial> singles_;
  std::vector<Trial> pairs_;
  std::vector<Found> found_;
};

}  // namespace attnfuzz::oracle
