// Plans cases that together have every pair of items, and then every triple. See problem/result/coverage.hpp.
//
// Each row of the plan starts from a combination that is still missing, and greedily adds the items that
// complete the most others. A row counts for what its case really has, which may differ from what was wanted.
#pragma once

#include <functional>
#include <mutex>

#include "problem/result/coverage.hpp"
#include "properties/choices.hpp"

namespace attnfuzz {

/// What an operation tells the plan.
struct PlanRules {
  Items items;
  /// A subject that compiles must not see a new configuration in each row. So this many rows in a row differ
  /// only in the `varying` items.
  int rows_per_configuration = 1;
  Items varying;
  /// A quick test, which may wrongly say yes. The items have at most one type, and one class of a quantity.
  std::function<bool(const Items&)> may_combine;
  /// Draws a case that has as many of the items as it can. `shared` is the same for a configuration's rows.
  std::function<Case(const Items&, Choices& shared, Choices& own)> realise;
};

/// Rows are planned on demand, by whichever thread asks first. The result does not depend on the order.
class CoveringPlan {
 public:
  CoveringPlan(PlanRules rules, std::uint64_t seed);

  /// After the last row, the rows repeat with other random choices.
  Case at(std::int64_t row);
  /// The combinations that are not known to be impossible once this many rows are planned.
  Combinations possible_after(std::int64_t rows);

 private:
  struct Row {
    Items wanted;
    std::uint64_t shared_draw = 0;
    std::uint64_t own_draw = 0;
  };

  void list_combinations();
  void plan(std::int64_t rows);
  void plan_new_configuration();
  Items completed(Items items, const Items& candidates, Choices& choices) const;
  std::int64_t gain(const Items& items, Item added) const;
  Case realised(const Row& row, std::uint64_t lap = 0) const;
  void accept(Row row, const Items& achieved);

  PlanRules rules_;
  std::uint64_t seed_;
  std::mutex mutex_;
  Combinations possible_;
  Combinations missing_;
  std::vector<Items> targets_;  ///< Every possible combination, with the most urgent last.
  std::vector<Row> rows_;
  std::vector<std::pair<std::size_t, Items>> ruled_out_;  ///< Each with the number of rows at the time.
  std::uint64_t draws_ = 0;
};

}  // namespace attnfuzz
