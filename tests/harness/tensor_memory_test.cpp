// The bulk operations on tensors, on the host and on a GPU.
#include "harness/memory/tensor_memory.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace attnfuzz {
namespace {

class BulkOperations : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (memory == nullptr) GTEST_SKIP() << "there is no GPU";
  }

  std::span<std::byte> filled(std::size_t bytes, ElementBits element) {
    const std::span<std::byte> all(held.emplace_back(memory->allocate(bytes)).get(), bytes);
    memory->fill(all, element);
    return all;
  }

  TensorMemory* memory = GetParam() == "cuda" ? gpu_memory() : &host_memory();
  std::vector<std::shared_ptr<std::byte[]>> held;
};

// This is more than one pass of a GPU's threads covers, and no multiple of the 16 bytes that each one takes.
constexpr std::size_t kManyBytes = (std::size_t{65} << 20U) + 12;

TEST_P(BulkOperations, FindTheFirstChangedByteWhereverItIs) {
  const std::span a = filled(kManyBytes, {0x04030201, 4});
  const std::span b = filled(kManyBytes, {0x04030201, 4});
  EXPECT_EQ(a.back(), std::byte{4});
  EXPECT_EQ(memory->first_difference(a.data(), b.data(), kManyBytes), std::nullopt);
  for (const std::size_t at : {kManyBytes - 1, kManyBytes - 13, std::size_t{4099}, std::size_t{0}}) {
    b[at] = std::byte{9};
    EXPECT_EQ(memory->first_difference(a.data(), b.data(), kManyBytes), at);
  }
}

TEST_P(BulkOperations, FindOnlyWholeElements) {
  const std::span bytes = filled(1002, {0x0201, 2});
  EXPECT_EQ(memory->find(bytes, {0x0102, 2}), std::nullopt);
  bytes[1001] = std::byte{7};
  EXPECT_EQ(memory->find(bytes, {0x0701, 2}), 500);
}

TEST_P(BulkOperations, CopyRowsToStridedGroupsAndNothingElse) {
  // Two tokens of two heads of 40 columns, in groups of 4.
  std::vector<std::byte> source(160);
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i + 1);
  const std::span target = filled(1000, {0, 1});
  const std::vector<RowCopy::Token> tokens{{500, 0}, {3, 80}};
  memory->copy_rows({target.data(), {200, 2, 16}, source, {40, 1, 4}, tokens, 2, 10, 4, 1});
  for (std::int64_t i = 0; i < 160; ++i)
    EXPECT_EQ(target[tokens[i / 80].to + i / 40 % 2 * 200 + i % 40 / 4 * 16 + i % 4 * 2], source[i]) << i;
  EXPECT_EQ(std::ranges::count(target, std::byte{0}), 840);
}

INSTANTIATE_TEST_SUITE_P(On, BulkOperations, testing::Values("cpu", "cuda"),
                         [](const auto& one) { return one.param; });

}  // namespace
}  // namespace attnfuzz
