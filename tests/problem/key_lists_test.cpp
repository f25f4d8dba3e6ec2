// What the lists of a sparse call promise to a kernel.
#include "problem/attention/key_lists.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <set>

namespace attnfuzz {
namespace {

struct SampledList {
  KeyLists lists;
  int kv_len;
  int blocks;
  KeyList list;
  std::vector<int> counted;  ///< The entries within the length.
  std::vector<int> valid;    ///< Those of them that name a block.
};

constexpr int kOwnKey = 6;

bool is_listed(int entry) { return entry != KeyList::kInvalid; }

/// Returns how many lists satisfy `holds`, over widths and KV lengths on both sides of each other.
int count_lists(KeyLists lists, const std::function<bool(const SampledList&)>& holds) {
  int count = 0;
  for (const int width : {1, 2, 9, 40}) {
    for (const int kv_len : {0, 1, 9, 30, 100}) {
      for (int index = 0; index < 10; ++index) {
        lists.width = width;
        lists.seed = index / 2;
        SampledList one{lists, kv_len, (kv_len + lists.block.keys - 1) / lists.block.keys,
                        key_list(lists, 3, index, kv_len, kOwnKey)};
        one.counted.assign(one.list.entries.begin(), one.list.entries.begin() + one.list.length);
        std::ranges::copy_if(one.counted, std::back_inserter(one.valid), is_listed);
        count += holds(one) ? 1 : 0;
      }
    }
  }
  return count;
}

constexpr int kSampledLists = 200;

bool has_repeat(const SampledList& one) {
  return std::set(one.valid.begin(), one.valid.end()).size() < one.valid.size();
}

TEST(KeyList, NamesDistinctBlocksOfItsRequestAndItsOwnAmongThem) {
  const auto keeps_promises = [](const SampledList& one) {
    const int own = std::min(kOwnKey, one.kv_len - 1) / one.lists.block.keys;
    return std::ssize(one.list.entries) == one.lists.width && one.list.length <= one.lists.width &&
           !has_repeat(one) && (one.kv_len == 0 || std::ranges::count(one.valid, own) == 1) &&
           std::ranges::all_of(one.valid, [&](int entry) { return entry >= 0 && entry < one.blocks; });
  };
  for (const Gaps gaps : every<Gaps>()) {
    for (const ListLengths lengths : every<ListLengths>()) {
      for (const ListBlock block : {ListBlock{}, ListBlock{2, 4}}) {
        EXPECT_EQ(count_lists({.gaps = gaps, .lengths = lengths, .block = block}, keeps_promises),
                  kSampledLists)
            << name_of(gaps) << " " << name_of(lengths);
      }
    }
  }
}

TEST(KeyList, HasGapsOnlyWhereItSays) {
  const auto ends_in_gap = [](const SampledList& one) {
    return std::ranges::is_partitioned(one.counted, is_listed);
  };
  const auto starts_with_gap = [](const SampledList& one) {
    return std::ranges::is_partitioned(one.counted, std::not_fn(is_listed));
  };
  const auto is_full = [](const SampledList& one) {
    return std::ssize(one.valid) == std::min(one.lists.width, one.blocks);
  };
  EXPECT_EQ(count_lists({}, is_full), kSampledLists);
  EXPECT_EQ(count_lists({}, ends_in_gap), kSampledLists);
  EXPECT_EQ(count_lists({.gaps = Gaps::trailing}, ends_in_gap), kSampledLists);
  EXPECT_LT(count_lists({.gaps = Gaps::trailing}, is_full), kSampledLists);
  EXPECT_EQ(count_lists({.gaps = Gaps::leading}, starts_with_gap), kSampledLists);
  EXPECT_LT(count_lists({.gaps = Gaps::leading}, ends_in_gap), kSampledLists);
  EXPECT_GT(count_lists({.gaps = Gaps::scattered},
                        [&](const SampledList& one) { return !ends_in_gap(one) && !starts_with_gap(one); }),
            0);
}

TEST(KeyList, WithALengthAndNoGapsNamesKeysOnBothSidesOfIt) {
  const auto is_all_keys = [](const SampledList& one) {
    const auto is_key = [&](int entry) { return entry >= 0 && entry < one.blocks; };
    return one.kv_len == 0 ? one.list.length == 0 : std::ranges::all_of(one.list.entries, is_key);
  };
  for (const ListLengths lengths : {ListLengths::per_request, ListLengths::per_row})
    EXPECT_EQ(count_lists({.lengths = lengths, .empty_rows = true}, is_all_keys), kSampledLists);
  EXPECT_EQ(count_lists({}, [](const SampledList& one) { return one.list.length == one.lists.width; }),
            kSampledLists);
}

TEST(KeyList, SharesItsLengthWithItsRequestUnlessEachRowHasOne) {
  const auto is_shared = [](const SampledList& one) {
    return one.list.length == key_list(one.lists, 3, 77, one.kv_len, 0).length;
  };
  for (const Gaps gaps : every<Gaps>()) {
    EXPECT_EQ(count_lists({.gaps = gaps, .lengths = ListLengths::per_request, .empty_rows = true}, is_shared),
              kSampledLists);
    EXPECT_LT(count_lists({.gaps = gaps, .lengths = ListLengths::per_row}, is_shared), kSampledLists);
  }
}

TEST(KeyList, RepeatsSortsAndIsEmptyOnRequest) {
  const auto is_sorted = [](const SampledList& one) { return std::ranges::is_sorted(one.valid); };
  const int empty = count_lists({.empty_rows = true},
                                [](const SampledList& one) { return one.kv_len > 0 && one.valid.empty(); });
  EXPECT_GT(count_lists({.repeats = true}, has_repeat), 0);
  EXPECT_EQ(count_lists({.gaps = Gaps::scattered, .repeats = true, .sorted = true}, is_sorted),
            kSampledLists);
  EXPECT_LT(count_lists({}, is_sorted), kSampledLists);
  EXPECT_GT(empty, 0);
  EXPECT_LT(empty, kSampledLists / 2);
}

}  // namespace
}  // namespace attnfuzz
