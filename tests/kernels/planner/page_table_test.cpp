#include "attnfuzz/kernels/page_table.hpp"

#include <gtest/gtest.h>

#include <random>

namespace attnfuzz::kernels::testing {
namespace {

using TableNumbers = std::vector<std::int32_t>;
constexpr PagePool kPool = {4, 10};

template <class Table, class Pool>
std::string reason(const Table& table, Pool pool) {
  return validate_table(table, pool).value_or(TableFault{}).reason;
}

TEST(DenseTable, ReadsOnlyTheEntriesThatLengthsNeed) {
  const TableNumbers entries = {9, 0, -7, 3, INT32_MAX, -7, -1, -1};
  EXPECT_EQ(reason(DenseTable{entries, TableNumbers{8, 4, 0}, 2, 1}, kPool), "");
  const TableFault fault = validate_table(DenseTable{entries, TableNumbers{8, 5, 0}, 2, 1}, kPool).value();
  EXPECT_EQ(std::tuple(fault.field, fault.index, fault.request),
            std::tuple(TableFault::Field::entries, 4, 1));
  EXPECT_EQ(fault.reason, "entries[4] of request 1 is 2147483647, outside a pool of 10");
  EXPECT_EQ(reason(DenseTable{}, kPool), "");
}

TEST(DenseTable, NamesWhatIsWrong) {
  const auto of = [](const TableNumbers& entries, const Numbers& kv_lens, int width, int gap = 0,
                     PagePool pool = kPool) {
    return reason(DenseTable{entries, kv_lens, width, gap}, pool);
  };
  EXPECT_EQ(of({10}, {1}, 1), "entries[0] of request 0 is 10, outside a pool of 10");
  EXPECT_EQ(of({-1}, {1}, 1), "entries[0] of request 0 is -1, outside a pool of 10");
  EXPECT_EQ(of({0}, {5}, 1), "kv_lens[0] of request 0 is 5, outside 0 to 4, what a row can hold");
  EXPECT_EQ(of({0}, {-1}, 1), "kv_lens[0] of request 0 is -1, outside 0 to 4, what a row can hold");
  EXPECT_EQ(of({0, 1}, {1, 1}, 1, 1), "entries has size 2, but needs 3");
  EXPECT_EQ(of({}, {}, -1), "width is -1, outside 0 to 2147483647");
  EXPECT_EQ(of({}, {}, 0, -1), "row_gap is -1, outside 0 to 2147483647");
  EXPECT_EQ(of({}, {}, 0, 0, {0, 1}), "page_size is 0, outside 1 to 2147483647");
  EXPECT_EQ(of({}, {}, 0, 0, {1, -1}), "pool is -1, outside 0 to 2147483647");
}

TEST(CsrTable, ConvertsToDense) {
  const auto dense =
      to_dense(CsrTable{TableNumbers{0, 2, 2, 3}, Numbers{7, 1, 7, -5}, Numbers{1, -9, 4}}, kPool);
  EXPECT_FALSE(dense.fault);
  EXPECT_EQ(dense.entries, (TableNumbers{7, 1, -1, -1, 7, -1}));
  EXPECT_EQ(dense.kv_lens, (TableNumbers{5, 0, 4}));
  EXPECT_EQ(std::pair(dense.width, dense.page_size), std::pair(2, 4));
}

TEST(CsrTable, NamesWhatIsWrong) {
  const auto of = [](const TableNumbers& indptr, const Numbers& indices, const Numbers& last,
                     const TableNumbers& kv_lens = {}, PagePool pool = kPool) {
    return to_dense(CsrTable{indptr, indices, last, kv_lens}, pool).fault.value_or(TableFault{}).reason;
  };
  EXPECT_EQ(of({}, {}, {}), "indptr has size 0, but needs 1");
  EXPECT_EQ(of({1, 1}, {0}, {1}), "indptr[0] is 1, not 0");
  EXPECT_TRUE(of({0, 2, 1}, {0, 0}, {1, 1}).starts_with("indptr[2] of request 1 is 1, outside 2 to 2"));
  EXPECT_TRUE(of({0, 3}, {0, 0}, {1}).starts_with("indptr[1] of request 0 is 3, outside 0 to 2"));
  EXPECT_EQ(of({0, 1}, {0}, {0}), "last_page_len[0] of request 0 is 0, outside 1 to 4");
  EXPECT_EQ(of({0, 1}, {0}, {5}), "last_page_len[0] of request 0 is 5, outside 1 to 4");
  EXPECT_EQ(of({0, 1, 3}, {0, 1, 10}, {1, 1}), "indices[2] of request 1 is 10, outside a pool of 10");
  EXPECT_EQ(of({0, 2}, {0, 1}, {3}, {7}), "");
  EXPECT_EQ(of({0, 2}, {0, 1}, {3}, {8}), "kv_lens[0] of request 0 is 8, but the table holds 7");
  EXPECT_EQ(of({0, 2}, {0, 1}, {3}, {7, 7}), "kv_lens has size 2, but needs 1");
  EXPECT_EQ(of({0, 2}, {0, 1}, {1}, {}, {INT32_MAX, 2}), "indptr[1] of request 0 takes kv_len past 2^31 - 1");
}

TEST(CsrTable, RefusesToGrowHuge) {
  constexpr int kSize = 20'000;
  TableNumbers indptr(kSize + 1, kSize);
  indptr[0] = 0;
  const auto dense = to_dense(CsrTable{indptr, TableNumbers(kSize), Numbers(kSize, 1)}, kPool);
  EXPECT_EQ(dense.fault.value().field, TableFault::Field::width);
}

TEST(TokenTable, ConvertsToDense) {
  const TableNumbers entries = {4, -3, -3, 9, 2, 99};
  const auto dense = to_dense(TokenTable{entries, TableNumbers{2, 0, 1}, 3, Numbers{1, -8, 0}}, 10);
  EXPECT_EQ(dense.entries, (TableNumbers{9, 2, -1, -1, 4, -1}));
  EXPECT_EQ(std::pair(dense.width, dense.page_size), std::pair(2, 1));
  EXPECT_EQ(to_dense(TokenTable{entries, TableNumbers{1, 2}, 3}, 10).entries, (Numbers{4, -1, 9, 2}));
}

TEST(TokenTable, NamesWhatIsWrong) {
  const auto of = [](const TableNumbers& kv_lens, int width, const Numbers& rows = {}) {
    return reason(TokenTable{TableNumbers{0, 1, 2, 10}, kv_lens, width, rows}, 10);
  };
  EXPECT_EQ(of({2}, 2, {1}), "entries[3] of request 0 is 10, outside a pool of 10");
  EXPECT_EQ(of({3}, 2), "kv_lens[0] of request 0 is 3, outside 0 to 2, the table's width");
  EXPECT_EQ(of({1}, 2, {2}), "rows[0] of request 0 is 2, outside 0 to 1, the table's rows");
  EXPECT_EQ(of({1, 1, 1}, 2), "entries has size 4, but needs 6");
  EXPECT_EQ(of({1}, 2, {0, 0}), "rows has size 2, but needs 1");
  EXPECT_EQ(of({}, -1), "width is -1, outside 0 to 2147483647");
}

/// Every array is an allocation of its exact size, so AddressSanitizer sees a read past it.
TEST(AnyTable, IsRefusedOrConvertsToAValidOne) {
  std::minstd_rand random(1);
  const auto number = [&] {
    constexpr int kValues[] = {0, 0, 0, 1, 1, 1, 2, 2, 3, -1, INT32_MIN, INT32_MAX};
    return kValues[random() % std::size(kValues)];
  };
  const auto numbers = [&] {
    TableNumbers values(random() % 4);
    for (int& value : values) value = number();
    return values;
  };
  int converted = 0;
  for (int i = 0; i < 20'000; ++i) {
    const TableNumbers lists[] = {numbers(), numbers(), numbers()};
    const PagePool pool{number(), number()};
    const DenseTable table{lists[0], lists[1], number(), number()};
    ASSERT_EQ(validate_table(table, pool).has_value(), !reason(table, pool).empty());
    for (const ConvertedTable& dense :
         {to_dense(CsrTable{lists[0], lists[1], lists[2]}, pool),
          to_dense(TokenTable{lists[0], lists[1], table.width, lists[2]}, pool.pages)}) {
      if (dense.fault) continue;
      converted += dense.width > 0;
      ASSERT_EQ(reason(DenseTable{dense.entries, dense.kv_lens, dense.width},
                       PagePool{dense.page_size, pool.pages}),
                "");
    }
  }
  EXPECT_GT(converted, 50);
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
