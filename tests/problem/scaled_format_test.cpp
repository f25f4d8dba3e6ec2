// The codes and scales of scaled caches, and where a row's bytes lie.
#include "problem/tensor/scaled_format.hpp"

#include <gmock/gmock.h>

#include <cmath>

namespace attnfuzz {
namespace {

ScaledRows rows_named(std::string_view name, int columns) {
  return {std::ranges::find(kNamedFormats, name, &NamedFormat::name)->format, columns};
}

/// Decodes a row as it lies in memory. `outside` holds the scales that are not in the row.
std::vector<float> decoded(const ScaledRows& rows, const std::vector<std::uint8_t>& stored,
                           const std::vector<std::uint8_t>& outside = {}) {
  std::vector<std::byte> plain(rows.plain_bytes());
  for (const ScaledRows::Piece& piece : rows.pieces()) {
    for (int i = 0; i < piece.bytes; ++i) {
      plain.at(piece.plain + i) = std::byte{piece.is_outside ? outside.at(piece.stored * piece.bytes + i)
                                                             : stored.at(piece.stored + i)};
    }
  }
  std::vector<float> values(rows.columns());
  rows.dequantise(plain.data(), values);
  return values;
}

TEST(Codes, OfFourBitsHaveTheirPublishedValues) {
  const std::array<float, 16> e2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  const std::array<float, 16> uint4{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  for (const auto& [code, values] : {std::pair{Code::e2m1, e2m1}, {Code::uint4, uint4}}) {
    for (unsigned bits = 0; bits < 16; ++bits) {
      EXPECT_EQ(code_value(code, bits), values.at(bits));
      EXPECT_EQ(code_value(code, bits | 0xf0U), values.at(bits)) << "the other nibble must not count";
      EXPECT_EQ(nearest_code(code, values.at(bits)), bits);
    }
  }
  EXPECT_TRUE(std::signbit(code_value(Code::e2m1, 8)));
}

TEST(Codes, OfE8m0ArePowersOfTwoAndOneNan) {
  const auto value_of = [](int bits) {
    const auto byte = static_cast<std::byte>(bits);
    return load_scale(ScaleType::e8m0, &byte);
  };
  double power = 0x1p-127;
  for (int bits = 0; bits < 255; ++bits, power *= 2) EXPECT_EQ(value_of(bits), power) << bits;
  EXPECT_EQ(value_of(127), 1);
  EXPECT_TRUE(std::isnan(value_of(255)));
}

TEST(Codes, RoundTiesToEvenAndSaturate) {
  using Roundings = std::vector<std::pair<float, float>>;
  const std::vector<std::pair<Code, Roundings>> all{
      {Code::e2m1, {{0.25, 0}, {0.75, 1}, {1.25, 1}, {1.75, 2}, {2.5, 2}, {3.5, 4}, {5, 4}, {-5, -4}}},
      {Code::e2m1, {{0.26, 0.5}, {2.51, 3}, {5.01, 6}, {7, 6}, {-1e30, -6}}},
      {Code::int8, {{0.5, 0}, {1.5, 2}, {2.5, 2}, {-2.5, -2}, {126.5, 126}, {127.5, 127}, {-1e9, -128}}},
      {Code::uint4, {{0.5, 0}, {-1.5, -2}, {6.5, 6}, {7.5, 7}, {-7.5, -8}, {-9, -8}}},
      {Code::e4m3, {{17, 16}, {19, 20}, {0x1p-10, 0}, {0x3p-10, 0x1p-8}, {432, 448}, {-1e9, -448}}}};
  for (const auto& [code, roundings] : all) {
    for (const auto& [value, nearest] : roundings)
      EXPECT_EQ(code_value(code, nearest_code(code, value)), nearest) << name_of(code) << " " << value;
  }
}

TEST(ScaledRows, OfGgmlQ4HaveAScaleAndThenSixteenBytesForEachBlock) {
  const ScaledRows rows = rows_named("q4_0", 64);
  ASSERT_EQ(rows.stored_bytes(), 36);
  std::vector<std::uint8_t> stored(36, 0x88);
  stored[0] = stored[18] = 0;
  stored[1] = 0x40;   // The first scale is 2.
  stored[19] = 0xb8;  // The second is -0.5.
  stored[2] = 0xf9;
  stored[35] = 0x0b;
  std::vector<float> wanted(64);
  wanted[0] = 2;
  wanted[16] = 14;
  wanted[47] = -1.5;
  wanted[63] = 4;
  EXPECT_EQ(decoded(rows, stored), wanted);
}

TEST(ScaledRows, OfMxfp4HaveNeighboursInOneByte) {
  const ScaledRows rows = rows_named("mxfp4", 64);
  ASSERT_EQ(rows.stored_bytes(), 32);
  std::vector<std::uint8_t> stored(32);
  stored[0] = 0xf1;
  stored[16] = 0x30;
  std::vector<float> wanted(64);
  wanted[0] = 1;
  wanted[1] = -12;
  wanted[33] = 0.375;
  EXPECT_EQ(decoded(rows, stored, {128, 125}), wanted);
}

TEST(ScaledRows, OfFlashMla656HaveCodesThenFourScalesThenBf16) {
  const ScaledRows rows = rows_named("flashmla_656", 576);
  ASSERT_EQ(rows.stored_bytes(), 656);
  std::vector<std::uint8_t> stored(656);
  stored[127] = stored[128] = stored[511] = 0x38;  // These codes are 1.
  stored[515] = 0x40;                              // The scales are 2, 0.5, 0 and 8.
  stored[519] = 0x3f;
  stored[527] = 0x41;
  stored[529] = 0xc0;
  stored[654] = 0xc0;
  stored[655] = 0x3f;
  std::vector<float> wanted(576);
  wanted[127] = 2;
  wanted[128] = 0.5;
  wanted[511] = 8;
  wanted[512] = -2;
  wanted[575] = 1.5;
  EXPECT_EQ(decoded(rows, stored), wanted);
}

TEST(ScaledRows, OfFlashMla584HaveCodesThenBf16AndSevenScalesElsewhere) {
  const ScaledRows rows = rows_named("flashmla_584", 512);
  EXPECT_EQ(rows.stored_bytes(), 584);
  EXPECT_EQ(rows.padded_scale_bytes(), 8);
  ASSERT_EQ(rows.data_bytes(), 576);
  std::vector<std::uint8_t> stored(576);
  stored[63] = stored[64] = stored[447] = 0x38;
  stored[449] = 0xc0;
  stored[574] = 0xc0;
  stored[575] = 0x3f;
  std::vector<float> wanted(512);
  wanted[63] = 2;
  wanted[64] = 0.5;
  wanted[447] = 8;
  wanted[448] = -2;
  wanted[511] = 1.5;
  EXPECT_EQ(decoded(rows, stored, {128, 126, 127, 127, 127, 127, 130}), wanted);
}

}  // namespace
}  // namespace attnfuzz
