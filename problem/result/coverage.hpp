// The pairs and triples of features, types and size classes that a run has covered.
//
// An item is one feature, one type or one size class. docs/reference/generated-cases.md lists the classes.
#pragma once

#include <climits>
#include <span>
#include <string>
#include <vector>

#include "problem/operation.hpp"

namespace attnfuzz {

struct Case;

/// Kernels often change their code path at a power of two, so a class starts just past one.
struct SizeClass {
  Quantity quantity;
  int low;
  int high = INT_MAX;
};

// clang-format off
inline constexpr auto kSizeClasses = [] {
  using enum Quantity;
  return std::to_array<SizeClass>({
      {q_len, 1, 1}, {q_len, 2, 8}, {q_len, 9, 128}, {q_len, 129, 2048}, {q_len, 2049},
      {kv_len, 1, 64}, {kv_len, 65, 512}, {kv_len, 513, 2048}, {kv_len, 2049, 8192}, {kv_len, 8193, 32768},
      {kv_len, 32769},
      {batch, 1, 1}, {batch, 2, 8}, {batch, 9, 64}, {batch, 65},
      {q_heads, 1, 8}, {q_heads, 9, 32}, {q_heads, 33},
      {group, 1, 1}, {group, 2, 4}, {group, 5, 8}, {group, 9},
      {head_dim, 1, 32}, {head_dim, 33, 64}, {head_dim, 65, 128}, {head_dim, 129, 256}, {head_dim, 257},
      {page_size, 1, 8}, {page_size, 9, 32}, {page_size, 33, 128}, {page_size, 129},
      {page_id, 0, 65535}, {page_id, 65536}});
}();
// clang-format on

/// Size classes cover the first two. The next two say that the tensors are empty or huge, whatever the sizes.
inline constexpr Features kUnpairedFeatures{Feature::gqa, Feature::several_requests, Feature::empty_batch,
                                            Feature::far_offsets, Feature::backward};

/// Items are numbered with the size classes first, then the types, and then the features.
using Item = int;
inline constexpr Item kFirstDtypeItem = kSizeClasses.size();
inline constexpr Item kFirstFeatureItem = kFirstDtypeItem + names(Dtype{}).size();
inline constexpr Item kItemCount = kFirstFeatureItem + names(Feature{}).size();

constexpr Item item_of(Dtype dtype) { return kFirstDtypeItem + static_cast<Item>(dtype); }
constexpr Item item_of(Feature feature) { return kFirstFeatureItem + static_cast<Item>(feature); }

/// Some items, in ascending order.
using Items = std::vector<Item>;

/// The items of the case's first call. Its lengths are those of its longest requests that have rows.
/// A call without any keys has none.
Items items_of(const Case& c, Features claimed = kAttentionFeatures | kOnlyInBackward);
Items with_item(Items items, Item item);

/// A set of pairs and triples of different items. The items of one may be given in any order.
struct Combinations {
  bool has(std::span<const Item> combination) const;
  void set(std::span<const Item> combination, bool on = true);
  /// Sets every pair and every triple among the items.
  void set_all(const Items& items, bool on = true);
  bool has_any_with(Item item) const;

  std::int64_t pairs() const;
  std::int64_t triples() const;
  Combinations& operator|=(const Combinations& other);
  Combinations& operator&=(const Combinations& other);

  // Each has one bit for each combination, in an order that does not depend on the number of items.
  std::string pair_bits;
  std::string triple_bits;
};

struct Coverage {
  Combinations seen;  ///< Those that a judged case had.
  /// Those that the contract and the device allow. It is empty if the run has no plan.
  Combinations possible;

  bool is_planned() const { return !possible.pair_bits.empty(); }
  /// A combination that was seen is possible, even if the plan found no call for it.
  Combinations all() const { return Combinations(possible) |= seen; }
  void add(const Coverage& other);
};

}  // namespace attnfuzz
