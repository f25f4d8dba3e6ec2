#include "properties/covering_plan.hpp"

#include <algorithm>
#include <map>

#include "properties/case_gen.hpp"
#include "support/stable_sort.hpp"

namespace attnfuzz {
namespace {

/// A target is tried this often among other items, and then this often alone, before it counts as impossible.
constexpr int kTriesAmongOthers = 2;
constexpr int kTriesAlone = 3;

// In choosing an item, a pair outweighs all triples. Kernels choose their code path by the two lengths above
// all, so a triple that has both of them counts for more than the others.
constexpr std::int64_t kPairWeight = 1 << 16;
constexpr std::int64_t kLengthsWeight = 64;

bool is_length(Item item) {
  return item < kFirstDtypeItem && (kSizeClasses.at(item).quantity == Quantity::q_len ||
                                    kSizeClasses.at(item).quantity == Quantity::kv_len);
}

/// A call has only one of the items that share this number. Each feature has a number of its own.
int family_of(Item item) {
  if (item < kFirstDtypeItem) return static_cast<int>(kSizeClasses.at(item).quantity);
  return item < kFirstFeatureItem ? kFirstDtypeItem : item;
}

int urgency_of(const Items& combination) {
  return combination.size() == 2 ? 2 : std::ranges::count_if(combination, is_length) == 2 ? 1 : 0;
}

RandomChoices plan_choices(std::uint64_t seed, std::uint64_t draw, std::uint64_t lap = 0) {
  return RandomChoices(rc::Random({seed, draw, 2, lap}));
}

}  // namespace

CoveringPlan::CoveringPlan(PlanRules rules, std::uint64_t seed) : rules_(std::move(rules)), seed_(seed) {}

void CoveringPlan::list_combinations() {
  const auto add = [&](Items combination) {
    if (!rules_.may_combine(combination)) return;
    possible_.set(combination);
    targets_.push_back(std::move(combination));
  };
  for (const Item b : rules_.items) {
    for (const Item a : rules_.items) {
      if (a < b && family_of(a) != family_of(b)) add({a, b});
    }
  }
  for (const std::vector<Items> pairs = targets_; const Items& pair : pairs) {
    const auto [a, b] = std::pair(pair[0], pair[1]);
    for (const Item c : rules_.items) {
      if (c > b && possible_.has(std::array{a, c}) && possible_.has(std::array{b, c})) add({a, b, c});
    }
  }
  missing_ = possible_;
  RandomChoices choices = plan_choices(seed_, draws_++);
  DerivedChoices(choices).shuffle(targets_);
  stable_sort_by(targets_, urgency_of);
}

std::int64_t CoveringPlan::gain(const Items& items, Item added) const {
  std::int64_t sum = 0;
  for (std::size_t b = 0; b < items.size(); ++b) {
    sum += missing_.has(std::array{items[b], added}) ? kPairWeight : 0;
    for (std::size_t a = 0; a < b; ++a) {
      const std::array triple{items[a], items[b], added};
      if (missing_.has(triple)) sum += std::ranges::count_if(triple, is_length) == 2 ? kLengthsWeight : 1;
    }
  }
  return sum;
}

Items CoveringPlan::completed(Items items, const Items& candidates, Choices& choices) const {
  std::map<int, Items> by_family;
  for (const Item item : candidates) by_family[family_of(item)].push_back(item);
  for (const Item item : items) by_family.erase(family_of(item));
  std::vector<Items> families;
  families.reserve(by_family.size());
  for (auto& [family, members] : by_family) families.push_back(std::move(members));
  choices.shuffle(families);
  // The lengths go first, or the other sizes would use up the budget.
  stable_sort_by(families, [](const Items& members) { return !is_length(members.front()); });
  for (Items& members : families) {
    choices.shuffle(members);
    std::optional<std::pair<std::int64_t, Item>> best;
    for (const Item item : members) {
      const auto goes_with = [&](Item other) { return possible_.has(std::array{item, other}); };
      if (!std::ranges::all_of(items, goes_with)) continue;
      const std::int64_t worth = gain(items, item);
      if ((!best || worth > best->first) && rules_.may_combine(with_item(items, item))) best = {worth, item};
    }
    if (!best) continue;
    // One feature can hide another's fault, as a window hides most keys. So not every useful one is added.
    const auto [worth, item] = *best;
    if (item < kFirstFeatureItem ||
        (worth >= kPairWeight ? !choices.one_in(4) : worth > 0 && choices.one_in(3)))
      items = with_item(std::move(items), item);
  }
  return items;
}

Case CoveringPlan::realised(const Row& row, std::uint64_t lap) const {
  RandomChoices shared = plan_choices(seed_, row.shared_draw, lap);
  RandomChoices own = plan_choices(seed_, row.own_draw, lap);
  return rules_.realise(row.wanted, shared, own);
}

void CoveringPlan::accept(Row row, const Items& achieved) {
  missing_.set_all(achieved, false);
  rows_.push_back(std::move(row));
}

void CoveringPlan::plan_new_configuration() {
  const Items target = std::move(targets_.back());
  targets_.pop_back();
  if (!missing_.has(target)) return;
  for (int attempt = 0; attempt < kTriesAmongOthers + kTriesAlone; ++attempt) {
    RandomChoices choices = plan_choices(seed_, draws_);
    Row row{attempt < kTriesAmongOthers ? completed(target, rules_.items, choices) : target, draws_ + 1,
            draws_ + 2};
    draws_ += 3;
    const Items achieved = items_of(realised(row));
    if (std::ranges::includes(achieved, target)) return accept(std::move(row), achieved);
  }
  const auto rule_out = [&](const Items& combination) {
    if (combination.size() < 2 || !missing_.has(combination)) return;
    missing_.set(combination, false);
    ruled_out_.emplace_back(rows_.size(), combination);
  };
  for (const Item third : target.size() == 2 ? rules_.items : Items{}) rule_out(with_item(target, third));
  rule_out(target);
}

void CoveringPlan::plan(std::int64_t rows) {
  if (draws_ == 0) list_combinations();
  while (std::ssize(rows_) < rows && !targets_.empty()) {
    if (rows_.size() % rules_.rows_per_configuration == 0) {
      plan_new_configuration();
      continue;
    }
    Items kept;
    std::ranges::set_difference(rows_.back().wanted, rules_.varying, std::back_inserter(kept));
    RandomChoices choices = plan_choices(seed_, draws_);
    Row row{completed(kept, rules_.varying, choices), rows_.back().shared_draw, draws_ + 1};
    draws_ += 2;
    const Items achieved = items_of(realised(row));
    accept(std::move(row), achieved);
  }
}

Case CoveringPlan::at(std::int64_t row) {
  std::unique_lock lock(mutex_);
  plan(row + 1);
  const std::int64_t count = std::ssize(rows_);
  const Row planned = count > 0 ? rows_[row % count] : Row{};
  lock.unlock();
  return realised(planned, count > 0 ? row / count : row);
}

Combinations CoveringPlan::possible_after(std::int64_t rows) {
  const std::scoped_lock lock(mutex_);
  plan(rows);
  // Other threads may have planned further, and what they found must not show.
  Combinations possible = possible_;
  for (const auto& [rows_before, combination] : ruled_out_) {
    if (std::cmp_less(rows_before, rows)) possible.set(combination, false);
  }
  return possible;
}

}  // namespace attnfuzz
