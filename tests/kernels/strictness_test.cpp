// Each check of the CPU back end, tripped by a small faulty kernel.
#include <gmock/gmock.h>

#include <set>
#include <thread>

#include "attnfuzz/simt.hpp"
#include "on_each_back_end.hpp"

namespace attnfuzz::simt {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Strictness = kernels::testing::WithSettings;
using StrictnessDeathTest = Strictness;

constexpr Launch kTwoWarps{{1}, 64, 256};
constexpr Bytes16 kSevens[2] = {{{7, 7, 7, 7}}, {{7, 7, 7, 7}}};

template <class Body>
LaunchResult try_to_run(const Launch& shape, const Body& body) {
  return launch(+[](const Body* inner) { (*inner)(thread_index()); }, shape, &body);
}

template <class Body>
void run(const Launch& shape, const Body& body) {
  ASSERT_EQ(try_to_run(shape, body).error, "");
}

std::vector<std::int64_t> order_of_threads(std::uint64_t seed) {
  cpu::settings().seed = seed;
  std::vector<std::int64_t> order;
  run({{3}, 128}, [&](int thread) {
    for (int round = 0; round < 2; ++round) {
      order.push_back(block_index().x * 128 + thread);
      sync_block();
    }
  });
  return order;
}

TEST_F(Strictness, TheSeedAloneDecidesTheOrder) {
  const auto first = order_of_threads(1);
  EXPECT_NE(order_of_threads(2), first);
  EXPECT_EQ(order_of_threads(1), first);
  std::thread([&] { EXPECT_EQ(order_of_threads(1), first); }).join();
}

/// What `reader` finds of thread 5's write, over several seeds.
std::set<int> values_read(int reader, void (*between)()) {
  std::set<int> values;
  for (cpu::settings().seed = 0; cpu::settings().seed < 16; ++cpu::settings().seed) {
    run(kTwoWarps, [&](int thread) {
      if (thread == 5) *shared_memory<int>() = 7;
      between();
      if (thread == reader) values.insert(*shared_memory<int>());
    });
  }
  return values;
}

TEST_F(Strictness, AMissingBarrierShows) {
  EXPECT_THAT(values_read(40, [] { sync_warp(); }), ElementsAre(-1, 7));
  EXPECT_THAT(values_read(40, [] { sync_block(); }), ElementsAre(7));
  EXPECT_THAT(values_read(6, [] {}), ElementsAre(-1, 7));
  EXPECT_THAT(values_read(6, [] { sync_warp(); }), ElementsAre(7));
}

TEST_F(Strictness, EveryBlockStartsWithPoisonedSharedMemory) {
  run({{3}, 1, 4}, [](int) {
    EXPECT_TRUE(std::isnan(*shared_memory<float>()));
    *shared_memory<float>() = 1;
  });
}

TEST_F(Strictness, CopiesLandOnlyWhenWaitedFor) {
  std::vector<std::vector<int>> seen;
  run({{1}, 1, 48}, [&](int) {
    int* shared = shared_memory<int>();
    const auto look = [&] { seen.push_back({shared[0], shared[4], shared[8]}); };
    shared[0] = shared[4] = shared[8] = 1;
    copy_async(shared, kSevens);
    commit_copies();
    copy_async(shared + 4, nullptr, false);
    commit_copies();
    copy_async(shared + 8, kSevens);
    sync_block();
    look();
    wait_copies<1>();
    look();
    wait_copies();
    look();
  });
  EXPECT_THAT(seen, ElementsAre(ElementsAre(-1, -1, -1), ElementsAre(7, -1, -1), ElementsAre(7, 0, -1)));
}

TEST_F(Strictness, LaunchesPastALimitFail) {
  const auto nothing = [](int) {};
  EXPECT_THAT(try_to_run({{1, 65'536}}, nothing).error, HasSubstr("grid of 1 x 65536 x 1"));
  EXPECT_THAT(try_to_run({{0}}, nothing).error, HasSubstr("empty"));
  EXPECT_THAT(try_to_run({{1}, 1025}, nothing).error, HasSubstr("threads"));
  cpu::settings() = {.grid_limit = {4, 3, 2}, .shared_bytes_limit = 100};
  EXPECT_THAT(try_to_run({{5}}, nothing).error, HasSubstr("limit of 4 x 3 x 2"));
  EXPECT_THAT(try_to_run({{1}, 1, 101}, nothing).error, HasSubstr("101 bytes of shared memory"));

  std::set<std::int64_t> threads;
  run({{4, 3, 2}, 33, 100}, [&](int thread) {
    threads.insert(((block_index().z * grid_size().y + block_index().y) * grid_size().x + block_index().x) *
                       block_size() +
                   thread);
  });
  EXPECT_EQ(threads.size(), 24 * 33);
  EXPECT_EQ(*threads.rbegin(), 24 * 33 - 1);
}

void two_barriers(int thread) {
  if (thread < 32) sync_block();
  if (thread >= 32) sync_block();
}

void early_exit(int thread) {
  if (thread != 9) sync_block();
}

TEST_F(StrictnessDeathTest, DivergentBarriers) {
  EXPECT_DEATH(run(kTwoWarps, &two_barriers), "divergent barrier: .*strictness_test.cpp");
  EXPECT_DEATH(run(kTwoWarps, &early_exit), "divergent barrier: only 63 of 64 threads");
}

void shuffle_in_half_a_warp(int thread) {
  if (thread % 2 == 0) shuffle_xor(thread, 2);
  sync_block();
}

void two_warp_operations(int thread) {
  if (thread % 2 == 0) shuffle_xor(thread, 2);
  sync_warp();
}

TEST_F(StrictnessDeathTest, DivergentWarps) {
  EXPECT_DEATH(run(kTwoWarps, &shuffle_in_half_a_warp), "deadlock: only 16 of 32 lanes");
  EXPECT_DEATH(run(kTwoWarps, &two_warp_operations), "divergent warp operation");
}

void load_matrix_at(int offset) {
  std::uint32_t fragments[2][4];
  load_matrices(fragments, [&](std::ptrdiff_t i) { return shared_memory<char>() + offset + 128 * i; });
}

TEST_F(StrictnessDeathTest, MisalignedVectors) {
  const char* message = "misaligned address: 8 bytes past a multiple of 16";
  EXPECT_DEATH(run(kTwoWarps, [](int) { load_vector<Bytes16>(&kSevens[0].words[2]); }), message);
  EXPECT_DEATH(run(kTwoWarps, [](int) { store_vector(shared_memory<char>() + 8, kSevens[0]); }), message);
  EXPECT_DEATH(run(kTwoWarps, [](int) { copy_async(shared_memory<char>(), &kSevens[0].words[2]); }), message);
  EXPECT_DEATH(run(kTwoWarps, [](int) { copy_async(shared_memory<char>() + 8, kSevens); }), message);
  EXPECT_DEATH(run(kTwoWarps, [](int) { load_matrix_at(8); }), message);
}

TEST_F(StrictnessDeathTest, AccessesOutsideSharedMemory) {
  EXPECT_DEATH(run(kTwoWarps, [](int) { load_matrix_at(128); }), "ldmatrix outside the block's 256 bytes");
  EXPECT_DEATH(run(kTwoWarps, [](int) { copy_async(shared_memory<char>() - 16, kSevens); }),
               "cp.async outside");
  EXPECT_DEATH(run(kTwoWarps, [](int) { shared_memory<volatile char>()[256] = 1; }), "");
}

#ifdef ATTNFUZZ_TEST_ASAN
TEST_F(StrictnessDeathTest, AddressSanitizerSeesIntoKernels) {
  const std::vector<Bytes16> global(1);
  EXPECT_DEATH(run(kTwoWarps, [](int) { shared_memory<volatile char>()[-1] = 1; }), "use-after-poison");
  EXPECT_DEATH(run(kTwoWarps, [&](int) { copy_async(shared_memory<char>(), global.data() + 1); }),
               "heap-buffer-overflow");
}
#endif

}  // namespace
}  // namespace attnfuzz::simt
