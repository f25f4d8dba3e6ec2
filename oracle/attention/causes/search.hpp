// Finds the readings under which a kernel's outputs are right.
#pragma once

#include "oracle/attention/causes/fitting_rows.hpp"
#include "oracle/attention/causes/found.hpp"

namespace attnfuzz::oracle {

class Search {
 public:
  /// The first scene must have a wrong row.
  Search(std::span<const JudgedCall> scenes, std::span<const FaultModel> slips);

  /// Single slips and pairs that fit every row, simplest first. No looser arithmetic is among them.
  std::vector<Found> causes();

  // These are for when causes() gave nothing.
  struct Near {
    Found found;
    double explained = 0;  ///< The share of the squared error.
  };
  std::optional<Near> nearest();
  /// Steps of looser arithmetic, or else pairs of them, that fit every row.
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
  /// Gives the loss that is left.
  double take_turns(Hypothesis& pair, std::size_t first);
  Hypothesis fitted_pair(const Hypothesis& base, const FaultModel& slip);
  void settle(Hypothesis reading);
  bool is_underdetermined(const Hypothesis& reading, std::int64_t weights) const;
  bool is_convincing(const Hypothesis& reading, const Residual& left) const;
  bool has_part_that_fits(const Hypothesis& pair);
  /// The sums over every row; or nothing if a row refutes the reading, which then joins the panel.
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
