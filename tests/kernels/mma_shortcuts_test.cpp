// The model of mma leaves out work for zeros at the end of A's rows, and for columns that repeat to the end.
// Reversing both axes changes no bit of a result, but takes those shortcuts away.
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "attnfuzz/simt.hpp"

namespace attnfuzz::simt {
namespace {

constexpr int kSquareSide = 16;
using SquareOfBits = std::array<std::array<std::uint32_t, kSquareSide>, kSquareSide>;

struct SquareProduct {
  SquareOfBits a;  ///< By row and depth.
  SquareOfBits b;  ///< By column and depth.
  SquareOfBits c;  ///< By row and column.
};

void multiply_square(SquareProduct* product, bool reversed) {
  const auto at = [&](int i) { return reversed ? kSquareSide - 1 - i : i; };
  const int g = thread_index() / 4;
  const int t = thread_index() % 4 * 2;
  const auto pair = [&](const auto& line, int k) { return line[at(k)] | line[at(k + 1)] << 16U; };
  const auto sum = [&](int i) -> auto& { return product->c[g + i % 4 / 2 * 8][at(i / 4 * 8 + t + i % 2)]; };
  std::uint32_t a[1][4];
  std::uint32_t b[1][4];
  float c[1][2][4];
  for (int i = 0; i < 4; ++i) {
    a[0][i] = pair(product->a[g + i % 2 * 8], t + i / 2 * 8);
    b[0][i] = pair(product->b[at(g + i / 2 * 8)], t + i % 2 * 8);
  }
  for (int i = 0; i < 8; ++i) c[0][i / 4][i % 4] = std::bit_cast<float>(sum(i));
  mma<Half>(c, a, b);
  for (int i = 0; i < 8; ++i) sum(i) = std::bit_cast<std::uint32_t>(c[0][i / 4][i % 4]);
}

SquareOfBits result_of(SquareProduct product, bool reversed) {
  EXPECT_TRUE(launch(multiply_square, {{1}}, &product, reversed).ok());
  return product.c;
}

TEST(MmaShortcuts, ChangeNoBit) {
  std::mt19937 random(1);
  const auto finite = [&] { return static_cast<std::uint32_t>(random() & 0xbfffU); };
  for (int depth = 1; depth <= kSquareSide; ++depth) {
    for (int columns = 1; columns <= kSquareSide; ++columns) {
      SquareProduct product;
      for (int i = 0; i < kSquareSide; ++i) {
        for (int j = 0; j < kSquareSide; ++j) {
          product.a[i][j] = j < depth ? finite() : finite() & 0x8000U;
          product.b[i][j] = i < columns ? finite() : product.b[i - 1][j];
          product.c[i][j] = j < columns ? finite() << 16U : product.c[i][j - 1];
        }
      }
      if (depth % 3 == 0) product.c[random() % kSquareSide][random() % kSquareSide] = finite() << 16U;
      ASSERT_EQ(result_of(product, false), result_of(product, true)) << depth << " by " << columns;
    }
  }
}

TEST(MmaShortcuts, ZerosStillMeetInfinitiesAndClearSigns) {
  SquareProduct product{};
  SquareOfBits expected{};
  product.c[3][4] = 0x80000000;
  EXPECT_EQ(result_of(product, false), expected);
  product.c[3][4] = 0xffc00000;
  expected[3][4] = 0x7fffffff;
  EXPECT_EQ(result_of(product, false), expected);
  product.c[3][4] = 0;
  product.b[4][15] = 0x7c00;
  for (auto& row : expected) row[4] = 0x7fffffff;
  EXPECT_EQ(result_of(product, false), expected);
}

}  // namespace
}  // namespace attnfuzz::simt
