// Number formats, value patterns and layouts.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "problem/attention/shapes.hpp"
#include "problem/attention/values.hpp"
#include "problem/tensor/dtype.hpp"

namespace attnfuzz {
namespace {

struct Conversions {
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);
  std::uint16_t infinity;
};

TEST(Dtype, RoundsEveryValueAndEveryTieToNearestEven) {
  for (const Conversions& format : {Conversions{fp16_to_float, float_to_fp16, 0x7c00},
                                    Conversions{bf16_to_float, float_to_bf16, 0x7f80}}) {
    for (std::uint16_t bits = 0; bits + 1 < format.infinity; ++bits) {
      const float low = format.widen(bits);
      const float tie = low + (format.widen(bits + 1) - low) / 2;
      ASSERT_EQ(format.narrow(low), bits);
      ASSERT_EQ(format.narrow(-low), bits | 0x8000U);
      ASSERT_EQ(format.narrow(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(format.narrow(tie), bits + bits % 2);
      ASSERT_EQ(format.narrow(std::nextafter(tie, INFINITY)), bits + 1);
    }
    EXPECT_EQ(format.narrow(INFINITY), format.infinity);
    EXPECT_TRUE(std::isnan(format.widen(format.narrow(NAN))));
  }
}

TEST(Dtype, RoundsEveryFp8ValueAndEveryTieToNearestEven) {
  for (const auto& [dtype, largest] : {std::pair{Dtype::e4m3, 0x7e}, {Dtype::e5m2, 0x7b}}) {
    for (int bits = 0; bits < largest; ++bits) {
      const float low = fp8_to_float(dtype, bits);
      const float tie = low + (fp8_to_float(dtype, bits + 1) - low) / 2;
      ASSERT_EQ(float_to_fp8(dtype, low), bits);
      ASSERT_EQ(float_to_fp8(dtype, -low), bits + 0x80);
      ASSERT_EQ(float_to_fp8(dtype, std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(float_to_fp8(dtype, tie), bits + bits % 2);
      ASSERT_EQ(float_to_fp8(dtype, std::nextafter(tie, INFINITY)), bits + 1);
    }
    EXPECT_EQ(fp8_to_float(dtype, largest), largest_finite(dtype));
    EXPECT_EQ(fp8_to_float(dtype, 1), smallest_step(dtype));
    EXPECT_EQ(round_to(dtype, 1e-30F), 0);
    EXPECT_TRUE(std::isnan(round_to(dtype, NAN)));
  }
  EXPECT_EQ(fp8_to_float(Dtype::e4m3, 0xb9), -1.125F);
  EXPECT_EQ(fp8_to_float(Dtype::e5m2, 0x3d), 1.25F);
  EXPECT_TRUE(std::isnan(round_to(Dtype::e4m3, 465)));
  EXPECT_EQ(round_to(Dtype::e5m2, 61440), INFINITY);
}

/// The value that the low bytes of `bits` hold.
double value_of(Dtype dtype, std::uint32_t bits) {
  return load(dtype, std::as_bytes(std::span(&bits, 1)).data());
}

std::uint32_t bits_of(Dtype dtype, double value) {
  std::uint32_t bits = 0;
  store(dtype, static_cast<float>(value), std::as_writable_bytes(std::span(&bits, 1)).data());
  return bits;
}

TEST(Dtype, EachRowOfTheTableAgreesWithItsConversions) {
  for (const Dtype dtype : every<Dtype>()) {
    const Format format = format_of(dtype);
    SCOPED_TRACE(format.name);
    EXPECT_EQ(from_name<Dtype>(format.name), dtype);
    EXPECT_EQ(bits_of(dtype, -0.0), 1U << (format.bits - 1U)) << "the sign is the highest bit";
    EXPECT_EQ(value_of(dtype, bits_of(dtype, 1) + 1), 1 + 2 * format.roundoff);
    EXPECT_EQ(value_of(dtype, 1), format.smallest);
    // The smallest normal number has an exponent field of 1 and a fraction of 0.
    EXPECT_EQ(value_of(dtype, static_cast<std::uint32_t>(0.5 / format.roundoff)), format.smallest_normal);
    EXPECT_EQ(value_of(dtype, bits_of(dtype, format.largest)), format.largest);
    EXPECT_FALSE(std::isfinite(value_of(dtype, bits_of(dtype, format.largest) + 1)));
    if (format.unwritten == 0) continue;
    EXPECT_TRUE(std::isnan(value_of(dtype, format.unwritten)));
    EXPECT_EQ(std::rotl(format.unwritten, format.bits), format.unwritten) << "the NaN fills the word";
    for (const double nan : {NAN, -NAN})
      EXPECT_NE(bits_of(dtype, nan), format.unwritten >> (32U - format.bits));
  }
}

TEST(Dtype, KnowsItsEdges) {
  EXPECT_EQ(fp16_to_float(0x3c00), 1);
  EXPECT_EQ(fp16_to_float(1), smallest_step(Dtype::fp16));
  EXPECT_EQ(bf16_to_float(0x7f7f), largest_finite(Dtype::bf16));
  EXPECT_EQ(round_to(Dtype::fp16, 65519), 65504);
  EXPECT_EQ(round_to(Dtype::fp16, 65520), INFINITY);
  EXPECT_EQ(round_to(Dtype::fp16, 1e30F), INFINITY);
  EXPECT_EQ(round_to(Dtype::fp16, 1e-30F), 0);
  std::array<std::byte, 2> stored{};
  store_saturating(Dtype::fp16, std::array{-1e9F}, stored.data());
  EXPECT_EQ(load(Dtype::fp16, stored.data()), -65504);
}

TEST(Dtype, StoresALongRowAsItDoesEachElement) {
  std::vector<float> row;
  for (std::uint64_t bits = 0; bits >> 32U == 0; bits += 0x7001)
    row.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  for (const Dtype dtype : every<Dtype>()) {
    const auto largest = static_cast<float>(largest_finite(dtype));
    std::vector<std::byte> together(row.size() * bytes_of(dtype));
    std::vector<std::byte> apart(together.size());
    store_saturating(dtype, row, together.data());
    for (std::size_t i = 0; i < row.size(); ++i)
      store(dtype, std::clamp(row[i], -largest, largest), &apart[i * bytes_of(dtype)]);
    EXPECT_TRUE(together == apart) << name_of(dtype);
  }
}

TEST(Values, AreTheSameOnEveryMachineAndInEveryRelease) {
  std::uint64_t hash = 0;
  std::array<float, 24> row{};
  for (const ScorePattern scores : every<ScorePattern>()) {
    // A new pattern continues the hash, so the figure for the earlier ones never changes.
    if (scores == ScorePattern::comb) {
      EXPECT_EQ(hash, 12883886259597843031U);
    }
    for (const ValuePattern v : every<ValuePattern>()) {
      const Values values{7, scores, 0.3F, 70, v, 1.7F, {60, 3}};
      for (const auto fill : {fill_q, fill_k, fill_v}) {
        for (int position = 0; position < 300; position += 7) {
          fill(values, {2, position, 5}, row);
          for (const float value : row) hash = mix_bits(hash + std::bit_cast<std::uint32_t>(value));
        }
      }
    }
  }
  EXPECT_EQ(hash, 356185254115870221U);
}

TEST(Values, NormalHasUnitVariance) {
  std::vector<float> row(100000);
  fill_k({}, {}, row);
  double sum = 0;
  double squares = 0;
  for (const double value : row) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / 1e5, 0, 0.01);
  EXPECT_NEAR(squares / 1e5, 1, 0.02);
}

TEST(Values, EachProbeColumnShowsOneKey) {
  const Values values{.v = ValuePattern::probe, .probes = {10, 40}};
  std::array<float, 6> row{};
  for (int key = 0; key < 60; ++key) {
    fill_v(values, {0, key, 0}, row);
    for (int column = 0; column < 6; ++column)
      ASSERT_EQ(row[column] != 0, key == values.probes[column % 2] + column / 2);
  }
}

TEST(Layout, DescribesTheCachesOfOtherLibraries) {
  using enum Axis;
  Call call{.heads = {8, 4, 64, 64}, .placement = {.paging = Paging{16, 10}}};
  const auto strides = [&](Tensor tensor) {
    const Geometry g = geometry_of(call, {}, tensor);
    return std::vector{g.offset,        g.strides[page],   g.strides[token],
                       g.strides[head], g.strides[column], g.span};
  };
  using Figures = std::vector<std::int64_t>;
  EXPECT_EQ(strides(Tensor::k), (Figures{0, 4096, 256, 64, 1, 40960}));
  call.placement.k = {.order = {page, head, token, column}, .offset = 8};
  call.placement.k.pad[token] = 8;
  EXPECT_EQ(strides(Tensor::k), (Figures{8, 4608, 72, 1152, 1, 46080}));
  call.placement.fused_kv = true;
  call.placement.k = {.order = {page, token, head, kv, column}};
  EXPECT_EQ(strides(Tensor::v), (Figures{64, 8192, 512, 128, 1, 81920}));
  call.broadcast_kv = true;
  EXPECT_EQ(strides(Tensor::v), (Figures{64, 2048, 128, 0, 1, 20480}));
}

}  // namespace
}  // namespace attnfuzz
