// A run reaches the sizes of real models, and covers the combinations that it says are possible.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "problem/attention/shapes.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/case_gen.hpp"
#include "tests/properties/attention/contracts.hpp"

namespace attnfuzz::attention {
namespace {

constexpr std::int64_t kDefaultRun = 600;

Coverage coverage_of(const Contract& contract, std::uint64_t seed, Speed speed, std::int64_t cases) {
  const CaseSource source(contract, seed, {}, RunScale(speed));
  Coverage coverage{.possible = source.possible_in(cases)};
  for (std::int64_t index = 0; index < cases; ++index)
    coverage.seen.set_all(items_of(source.at(index).c, contract.features));
  return coverage;
}

Contract paged_contract(const std::string& more = "") {
  return contract_from(
      R"({"dtypes": ["bf16"], "head_dims": [64, 128], "features": ["causal", "gqa", "paged"])" +
      (more.find("page_sizes") == std::string::npos ? R"(, "page_sizes": [16])" + more : more) + "}");
}

TEST(LargeCalls, CoverEveryPairInADefaultRun) {
  for (const Contract& contract : {general_contract(), dense_contract(), widest_contract(Form::bhsd)}) {
    for (const Speed speed : {Speed::host, Speed::gpu}) {
      const Coverage coverage = coverage_of(contract, 1, speed, kDefaultRun);
      EXPECT_EQ(coverage.seen.pairs(), coverage.all().pairs()) << contract_text(contract);
      // The plan must not have reached that by giving up on pairs which random cases have.
      EXPECT_GT(coverage.possible.pairs(), coverage.all().pairs() * 99 / 100) << contract_text(contract);
    }
  }
}

TEST(LargeCalls, CoverEveryTripleInALongerRun) {
  const Coverage coverage = coverage_of(paged_contract(), 2, Speed::host, 3000);
  EXPECT_EQ(coverage.seen.triples(), coverage.all().triples());
  EXPECT_GT(coverage.seen.triples(), 4000);
}

TEST(LargeCalls, AreReportedAsMissingFromAShortRun) {
  const Coverage coverage = coverage_of(general_contract(), 1, Speed::gpu, 100);
  EXPECT_LT(coverage.seen.pairs(), coverage.all().pairs() * 9 / 10);
}

TEST(LargeCalls, DoNotDependOnTheOrderInWhichTheyAreAskedFor) {
  const CaseSource forwards(general_contract(), 4);
  const CaseSource backwards(general_contract(), 4);
  std::map<int, attnfuzz::Case> cases;
  for (int index = 300; index >= 120; --index) cases[index] = backwards.at(index).c;
  const Combinations early = forwards.possible_in(150);
  for (const auto& [index, c] : cases) ASSERT_TRUE(forwards.at(index).c == c) << index;
  EXPECT_EQ(backwards.possible_in(150).pair_bits, early.pair_bits);
}

TEST(LargeCalls, HaveRealHeadsInEveryOctaveOfLength) {
  for (const std::uint64_t seed : {1, 2, 3}) {
    const CaseSource source(general_contract(), seed, {}, RunScale(Speed::gpu));
    std::set<int> octaves;
    std::set<std::string> reached;
    for (int index = 0; index < 1000; ++index) {
      const Call call = case_at(source, index).calls.front();
      const Extents most = extents_of(call);
      if (call.heads.q >= 16 && call.heads.qk_size >= 64)
        octaves.insert(std::bit_width(static_cast<unsigned>(most.max_kv_len)));
      if (call.heads == Heads{64, 8, 128, 128} || call.heads == Heads{64, 8, 64, 64})
        reached.insert("64/8 heads");
      if (most.max_q_len > 8192 && most.max_kv_len > 8192) reached.insert("long prefill");
      if (most.max_kv_len > 1'000'000) reached.insert("a million keys");
      if (call.placement.paging && call.placement.paging->page_size == 16 && call.heads.qk_size == 128 &&
          call.placement.paging->pool_pages > 65536 && most.max_kv_len > 1024)
        reached.insert("a large pool");
    }
    for (int octave = 8; octave <= 17; ++octave)
      EXPECT_TRUE(octaves.contains(octave)) << seed << ' ' << octave;
    EXPECT_EQ(reached.size(), 4U) << seed << ::testing::PrintToString(reached);
  }
}

TEST(LargeCalls, AreFewerAndCheaperOnASlowDeviceButStillLong) {
  Contract contract = general_contract();
  contract.max_work = 100'000'000;
  const CaseSource source(contract, 1);
  int long_calls = 0;
  for (int index = 0; index < kDefaultRun; ++index) {
    const Case c = case_at(source, index);
    long_calls += extents_of(c.calls).max_kv_len > 8192 && work_of(c) <= contract.max_work ? 1 : 0;
  }
  EXPECT_GT(long_calls, 10);
  EXPECT_LT(long_calls, 40);
}

TEST(LargeCalls, KeepEachExtremeUnderAContractThatForbidsItsUsualForm) {
  for (const char* more :
       {R"(, "without": ["rows_without_keys"])",
        R"(, "without": ["rows_without_keys", "empty_requests"], "always": ["causal"])",
        R"(, "lengths": ["q_within_kv"])", R"(, "max_q_len": 16)",
        R"(, "page_sizes": [256], "without": ["packed"])",
        R"(, "page_sizes": [256], "without": ["packed", "shared_pages", "empty_requests"])"}) {
    const Contract contract = paged_contract(more);
    Extents most;
    int heads = 0;
    for (int number = 0; number < 10; ++number) {
      RandomChoices choices(random_for(1, number));
      const Case c{{draw_extreme_call(choices, contract, number)}};
      ASSERT_TRUE(is_valid(c) && !violation(contract, c)) << more << describe(c).front();
      const Extents own = extents_of(c.calls);
      // Only the kind that is about rows counts for them, since a huge batch has as many.
      if (own.batch < 65536) most.q_rows = std::max(most.q_rows, own.q_rows);
      most.batch = std::max(most.batch, own.batch);
      most.max_kv_len = std::max(most.max_kv_len, own.max_kv_len);
      heads = std::max(heads, c.calls.front().heads.q);
    }
    EXPECT_GT(std::min<std::int64_t>({most.q_rows, most.batch, most.max_kv_len, heads}), 65535) << more;
  }
}

TEST(LargeCalls, TakeEveryAxisOfEveryTensorPast32Bits) {
  const CaseSource source(widest_contract(Form::bhsd), 1);
  std::set<std::pair<Tensor, Axis>> reached;
  for (int index = 0; index < 600; ++index) {
    const Call call = source.at(index).c.as<Case>().calls.front();
    for (const Tensor tensor : tensors_of(call)) {
      const Geometry geometry = geometry_of(call, extents_of(call), tensor);
      for (const Axis axis : {Axis::batch, Axis::head, Axis::token}) {
        const std::int64_t last_tile = (geometry.sizes[axis] - 1) / 128 * 128;
        const std::int64_t last = axis == Axis::token ? last_tile : geometry.sizes[axis] - 1;
        if (last * geometry.strides[axis] >= std::int64_t{1} << 32) reached.emplace(tensor, axis);
      }
    }
  }
  for (const Tensor tensor : {Tensor::q, Tensor::k, Tensor::v, Tensor::out, Tensor::mask}) {
    for (const Axis axis : {Axis::batch, Axis::head, Axis::token})
      EXPECT_TRUE(reached.contains({tensor, axis})) << name_of(tensor) << " " << name_of(axis);
  }
}

TEST(LargeCalls, OftenHaveTheTransposedViewsOfAModel) {
  const CaseSource source(widest_contract(Form::bhsd), 1);
  const std::vector transposed{Axis::batch, Axis::token, Axis::head, Axis::column};
  int decodes = 0;
  for (int index = 0; index < 600; ++index) {
    const Call call = source.at(index).c.as<Case>().calls.front();
    const bool is_batched_decode = call.requests.size() > 1 && extents_of(call).max_q_len <= 8;
    decodes += is_batched_decode && call.heads.q > 1 && call.placement.q.order == transposed ? 1 : 0;
  }
  EXPECT_GE(decodes, 12);
}

}  // namespace
}  // namespace attnfuzz::attention
