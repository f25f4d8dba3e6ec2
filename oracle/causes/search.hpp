// Finds the readings under which a kernel's outputs are right.
#pragma once

#include "oracle/causes/found.hpp"
#include "oracle/causes/panel.hpp"

namespace attnfuzz::oracle {

class Search {
 public:
  /// The first scene must have a wrong row.
  Search(std::span<const Scene> scenes, std::span<const Slip> slips);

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
    Reading reading;
    double loss = 0;
  };

  void try_singles();
  void try_pairs();
  void refit_factors();
  void step_through_pairs();
  /// Gives the loss that is left.
  double take_turns(Reading& pair, std::size_t first);
  Reading fitted_pair(const Reading& base, const Slip& slip);
  void settle(Reading reading);
  bool is_underdetermined(const Reading& reading, std::int64_t weights) const;
  bool is_convincing(const Reading& reading, const Residual& left) const;
  bool has_part_that_fits(const Reading& pair);
  /// The sums over every row; or nothing if a row refutes the reading, which then joins the panel.
  std::optional<Residual> verify(const Reading& reading);
  bool fits_samples(const Reading& reading);
  std::pair<double, double> range_of(const Reading& reading, std::size_t which);
  bool has_same_effect(const Reading& a, const Reading& b) const;
  bool repeats(const Found& later, const Found& earlier) const;

  std::span<const Scene> scenes_;
  std::span<const Slip> slips_;
  Panel panel_;
  Residual as_meant_;
  std::vector<Trial> singles_;
  std::vector<Trial> pairs_;
  std::vector<Found> found_;
};

}  // namespace attnfuzz::oracle
