// The primitives against their definitions on each back end, and the two back ends against each other.
#include <cmath>
#include <numeric>
#include <random>

#include "on_each_back_end.hpp"
#include "problem/tensor/dtype.hpp"

namespace attnfuzz::kernels::testing {
namespace {

using simt::kWarpSize;

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }

/// c + a * b for 16 by 16 matrices, with `b` transposed: both have the summed axis last.
struct Product {
  std::uint16_t a[16][16] = {};
  std::uint16_t b[16][16] = {};
  float c[16][16] = {};
};

/// Spreads the matrices over lanes as the PTX manual lays out m16n8k16, and gathers the results.
std::vector<Product> multiply(const BackEnd& back_end, std::vector<Product> products, bool bf16) {
  std::vector<MmaLane> lanes(products.size() * kWarpSize);
  const auto each_pair = [&](auto visit) {
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      for (int word = 0; word < 4; ++word)
        visit(lanes[i], products[i / kWarpSize], i % kWarpSize / 4, i % 4 * 2, word % 2, word / 2);
    }
  };
  each_pair([](MmaLane& lane, const Product& p, int row, int column, int low, int high) {
    std::memcpy(&lane.a[0][low + 2 * high], &p.a[row + 8 * low][column + 8 * high], 4);
    std::memcpy(&lane.b[0][low + 2 * high], &p.b[row + 8 * high][column + 8 * low], 4);
    std::memcpy(&lane.c[0][high][low + low], &p.c[row + 8 * low][column + 8 * high], 8);
  });
  const Buffer<MmaLane> buffer(back_end, lanes);
  EXPECT_EQ(back_end.probe_mma(buffer.data(), static_cast<int>(products.size()), bf16).error, "");
  lanes = buffer.read();
  each_pair([](const MmaLane& lane, Product& p, int row, int column, int low, int high) {
    std::memcpy(&p.c[row + 8 * low][column + 8 * high], &lane.c[0][high][low + low], 8);
  });
  return products;
}

class Primitives : public OnEachBackEnd {};
INSTANTIATE_TEST_SUITE_P(, Primitives, ::testing::Values("cpu", "cuda"), Primitives::name);

TEST_P(Primitives, MmaMultipliesSmallIntegersExactly) {
  for (const bool bf16 : {false, true}) {
    const auto a = [](int row, int k) { return static_cast<float>((row * 7 + k * k) % 23 - 11); };
    const auto b = [](int column, int k) { return static_cast<float>((column * 5 + k * 3) % 19 - 9); };
    Product product;
    for (int i = 0; i < 256; ++i) {
      product.a[i / 16][i % 16] = (bf16 ? float_to_bf16 : float_to_fp16)(a(i / 16, i % 16));
      product.b[i / 16][i % 16] = (bf16 ? float_to_bf16 : float_to_fp16)(b(i / 16, i % 16));
      product.c[i / 16][i % 16] = static_cast<float>(i);
    }
    const Product result = multiply(back_end(), {product}, bf16)[0];
    for (int i = 0; i < 256; ++i) {
      auto expected = static_cast<float>(i);
      for (int k = 0; k < 16; ++k) expected += a(i / 16, k) * b(i % 16, k);
      ASSERT_EQ(result.c[i / 16][i % 16], expected) << i;
    }
  }
}

TEST_P(Primitives, MmaCutsTowardZeroAt25Bits) {
  if (!on_cpu() && !gpu_is_hopper()) GTEST_SKIP() << "other GPUs keep another number of bits";
  Product product;
  for (int k = 0; k < 16; ++k) {
    product.b[0][k] = float_to_bf16(1);
    product.a[0][k] = float_to_bf16(0x1p-25F);
    product.a[1][k] = float_to_bf16(0x1p-26F);
    product.a[2][k] = float_to_bf16(k < 7 ? -0x1p-25F : 0);
  }
  product.c[0][0] = product.c[1][0] = 1;
  product.c[2][0] = -1;
  const Product result = multiply(back_end(), {product}, true)[0];
  EXPECT_EQ(result.c[0][0], 1 + 0x1p-21F);
  EXPECT_EQ(result.c[1][0], 1);
  EXPECT_EQ(result.c[2][0], -1 - 0x1p-23F);
}

TEST_P(Primitives, MmaSpreadsNanThroughAZeroWeight) {
  Product product;
  product.b[3][5] = float_to_fp16(INFINITY);
  product.a[1][5] = float_to_fp16(-2);
  const Product result = multiply(back_end(), {product}, false)[0];
  EXPECT_TRUE(std::isnan(result.c[0][3]));
  EXPECT_EQ(result.c[1][3], -INFINITY);
  EXPECT_EQ(result.c[0][2], 0);
}

TEST_P(Primitives, MovesDeliverTheRightElements) {
  std::vector<std::uint16_t> indices(256);
  std::iota(indices.begin(), indices.end(), 0);
  const Buffer<std::uint16_t> matrix(back_end(), indices);
  const Buffer<MovesLane> buffer(back_end(), std::vector<MovesLane>(kWarpSize));
  ASSERT_EQ(back_end().probe_moves(matrix.data(), buffer.data()).error, "");
  const std::vector<MovesLane> lanes = buffer.read();
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned corner = i % 2 * 128 + i / 2 * 8;
      const unsigned straight = corner + lane / 4 * 16 + lane % 4 * 2;
      const unsigned transposed = corner + lane % 4 * 32 + lane / 4;
      EXPECT_EQ(lanes[lane].straight[0][i], straight | (straight + 1) << 16U);
      EXPECT_EQ(lanes[lane].transposed[0][i], transposed | (transposed + 16) << 16U);
    }
    EXPECT_EQ(lanes[lane].from_lane_5, 5);
    EXPECT_EQ(lanes[lane].from_xor_3, lane ^ 3U);
  }
}

TEST_P(Primitives, ConversionsRoundToNearestEven) {
  // Steps of half an fp16 unit reach every tie of both formats, and their neighbours.
  std::vector<Conversion> inputs;
  for (std::uint32_t bits = bits_of(0x1p-26F); bits < bits_of(0x1p18F); bits += 0x1000) {
    const auto value = std::bit_cast<float>(bits + static_cast<std::uint32_t>(inputs.size() % 3) - 1);
    inputs.push_back({inputs.size() % 5 == 0 ? -value : value});
  }
  const Buffer<Conversion> buffer(back_end(), inputs);
  ASSERT_EQ(back_end().probe_conversions(buffer.data(), static_cast<int>(inputs.size()) / kWarpSize).error,
            "");
  for (const Conversion& item : buffer.read()) {
    const float x = item.input;
    ASSERT_EQ(item.fp16_pair, float_to_fp16(x) | std::uint32_t{float_to_fp16(-x)} << 16U) << x;
    ASSERT_EQ(item.bf16_pair, float_to_bf16(x) | std::uint32_t{float_to_bf16(-x)} << 16U) << x;
    ASSERT_EQ(item.through_fp16, round_to(attnfuzz::Dtype::fp16, x));
    ASSERT_EQ(item.through_bf16, round_to(attnfuzz::Dtype::bf16, x));
    ASSERT_NEAR(bits_of(item.power_of_two), bits_of(x < -126 ? 0 : std::exp2(x)), 2) << x;
  }
}

/// Operands whose exponent fields lie in a range, with a share of zeros.
struct Spread {
  const char* name;
  bool bf16;
  std::uint32_t low, high;
  std::uint32_t c_low, c_high;
};

std::vector<Product> random_products(const Spread& spread) {
  std::mt19937 random(1);
  const auto draw = [&](std::uint32_t low, std::uint32_t high, unsigned fraction_bits, unsigned width,
                        unsigned zeros) {
    const std::uint32_t sign = random() % 2;
    const std::uint32_t exponent = low + random() % (high - low + 1);
    const std::uint32_t fraction = random() % (1U << fraction_bits);
    return sign << (width - 1) | (random() % 16 < zeros ? 0 : exponent << fraction_bits | fraction);
  };
  std::vector<Product> products(512);
  for (std::size_t n = 0; n < products.size(); ++n) {
    for (int i = 0; i < 256; ++i) {
      products[n].a[i / 16][i % 16] = draw(spread.low, spread.high, spread.bf16 ? 7 : 10, 16, n % 17);
      products[n].b[i / 16][i % 16] = draw(spread.low, spread.high, spread.bf16 ? 7 : 10, 16, n % 3);
      products[n].c[i / 16][i % 16] = std::bit_cast<float>(draw(spread.c_low, spread.c_high, 23, 32, 4));
    }
  }
  return products;
}

TEST(BackEndsAgree, OnMmaBitForBit) {
  if (!gpu_is_hopper()) GTEST_SKIP() << "no Hopper GPU";
  for (const Spread& spread : {Spread{"fp16 near 1", false, 13, 16, 120, 132},
                               {"fp16 subnormal", false, 0, 3, 90, 105},
                               {"fp16 any", false, 0, 31, 0, 255},
                               {"bf16 near 1", true, 124, 128, 120, 132},
                               {"bf16 underflow", true, 48, 64, 0, 2},
                               {"bf16 overflow", true, 186, 191, 250, 254},
                               {"bf16 any", true, 0, 255, 0, 255}}) {
    const std::vector<Product> products = random_products(spread);
    const std::vector<Product> cpu = multiply(cpu_back_end(), products, spread.bf16);
    const std::vector<Product> gpu = multiply(*cuda_back_end(), products, spread.bf16);
    int different = 0;
    for (std::size_t i = 0; i < 256 * products.size(); ++i) {
      const auto at = [&](const std::vector<Product>& all) {
        return bits_of(all[i / 256].c[i / 16 % 16][i % 16]);
      };
      if (at(cpu) != at(gpu) && ++different <= 6) {
        ADD_FAILURE() << spread.name << ", element " << i << std::hex << ": from " << at(products)
                      << " the CPU gets " << at(cpu) << " and the GPU " << at(gpu);
      }
    }
    EXPECT_EQ(different, 0) << spread.name;
  }
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
