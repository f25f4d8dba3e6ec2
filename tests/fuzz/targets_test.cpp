// The fuzz targets as plain functions, without libFuzzer.
#include <gmock/gmock.h>

#include <filesystem>
#include <set>

#include "fuzz/attention/list_model.hpp"
#include "fuzz/attention/table_model.hpp"
#include "fuzz/json_mutator.hpp"
#include "fuzz/linked_subject.hpp"
#include "fuzz/target.hpp"
#include "harness/worker/worker.hpp"
#include "problem/case.hpp"
#include "support/error.hpp"
#include "support/field.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::fuzz {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

DerivedChoices seeded() {
  ByteChoices seed("1");
  return DerivedChoices(seed);
}

struct Named {
  const char* name;
  std::unique_ptr<Target> (*make)();
  int random_inputs;
};

class Targets : public ::testing::TestWithParam<Named> {};

TEST_P(Targets, PassTheirWholeCorpus) {
  const auto target = GetParam().make();
  int reached = 0;
  const auto folder = std::filesystem::path(ATTNFUZZ_SOURCE_DIR) / "corpus/fuzz" / GetParam().name;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    const Execution execution = target->run(read_file(file.path()));
    EXPECT_FALSE(execution.outcome.failure) << file.path() << ": " << execution.outcome.failure->detail;
    reached += execution.reached ? 1 : 0;
  }
  EXPECT_GE(reached, 10);
}

TEST_P(Targets, MutateInputsSoThatNearlyAllReachTheCode) {
  const auto target = GetParam().make();
  DerivedChoices random = seeded();
  std::string bytes;
  int reached = 0;
  std::set<std::size_t> kinds;
  for (int i = 0; i < GetParam().random_inputs; ++i) {
    while (!target->mutate(bytes, 2048, random)) {
    }
    const Execution execution = target->run(bytes);
    ASSERT_FALSE(execution.outcome.failure) << target->show(bytes).text << "\n"
                                            << execution.outcome.failure->detail;
    reached += execution.reached ? 1 : 0;
    kinds.insert(execution.kind);
  }
  EXPECT_GE(reached, GetParam().random_inputs * 9 / 10);
  EXPECT_GE(kinds.size(), target->kinds().size() - 1);
}

INSTANTIATE_TEST_SUITE_P(
    Each, Targets,
    ::testing::Values(Named{"attention", [] { return bundled("attention"); }, 40},
                      Named{"backward", [] { return bundled("backward"); }, 20},
                      Named{"batch-split", batch_split, 2000}, Named{"case-file", case_file, 1000},
                      Named{"delta", [] { return bundled("delta"); }, 20}, Named{"key-lists", key_lists, 100},
                      Named{"merge", [] { return bundled("merge"); }, 200},
                      Named{"page-table", page_table, 200}, Named{"recordings", recordings, 500},
                      Named{"state-slots", state_slots, 10}),
    [](const auto& named) {
      std::string name = named.param.name;
      std::ranges::replace(name, '-', '_');
      return name;
    });

TEST(MergeTarget, HasSeedsForEveryFeatureOfTheBundledMerge) {
  const auto target = bundled("merge");
  Features exercised;
  for (const auto& file : std::filesystem::directory_iterator(ATTNFUZZ_SOURCE_DIR "/corpus/fuzz/merge"))
    exercised = exercised | target->run(read_file(file.path())).outcome.exercised;
  EXPECT_EQ(exercised.text(),
            parse_contract(contract_text_of(*linked_subjects("merge").at(0)))->features.text());
}

TEST(DeltaTarget, HasSeedsForEveryFeatureOfTheBundledKernels) {
  const auto target = bundled("delta");
  Features used;
  for (const auto& file : std::filesystem::directory_iterator(ATTNFUZZ_SOURCE_DIR "/corpus/fuzz/delta"))
    used = used | features_used(target->show(read_file(file.path())).c.value());
  Features claimed;
  for (const AttnfuzzSubject* entry : linked_subjects("delta"))
    claimed = claimed | parse_contract(contract_text_of(*entry))->features;
  EXPECT_EQ(used.text(), claimed.text());
}

TEST(MergeTarget, FindsAPlantedFaultThroughAWorker) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const std::string library = build / "test-subjects/faulty_merges.so";
  const Command command{build / "bin/attnfuzz", "worker"};
  const std::vector<Listing> listings = list_library(command, library);
  const auto first_failing = [&](const char* name) -> std::optional<Case> {
    const auto index = static_cast<int>(std::ranges::find(listings, name, &Listing::name) - listings.begin());
    const auto target = through_worker({.label = name,
                                        .library = library,
                                        .index = index,
                                        .contract = parse_contract(listings.at(index).contract)},
                                       {command});
    DerivedChoices random = seeded();
    std::string bytes;
    for (int i = 0; i < 200; ++i) {
      if (target->mutate(bytes, 256, random) && target->run(bytes).outcome.failure)
        return target->show(bytes).c;
    }
    return std::nullopt;
  };
  EXPECT_FALSE(first_failing("right"));
  EXPECT_TRUE(features_used(first_failing("both_empty_nan").value()).has(Feature::both_empty));
}

TEST(CaseFile, AShortFileWithALongTableStaysShort) {
  const std::string text = read_file(ATTNFUZZ_SOURCE_DIR "/corpus/cases/long-table-in-order.json");
  EXPECT_FALSE(case_file()->run(text).outcome.failure);
  EXPECT_LT(case_text(parse_case(text)).size(), 2 * text.size());
}

TEST(ByteChoices, TakeAsFewBytesAsTheyNeedAndThenGiveZero) {
  ByteChoices choices("\x07\x01\x02\xff");
  EXPECT_EQ(choices.below(1), 0U);
  EXPECT_EQ(choices.below(5), 2U);
  EXPECT_EQ(choices.below(1000), 0x201U);
  EXPECT_EQ(choices.below(UINT64_MAX), 0xffU);
  EXPECT_EQ(choices.below(256), 0U);
}

std::vector<std::string> wrong_in(const Table& table) {
  std::vector<std::string> names;
  for (const Place& place : meaning_of(table).wrong) names.push_back(name_of(place));
  return names;
}

TEST(TableModel, BlamesOnlyDenseEntriesThatAreNeeded) {
  Table table{
      .page_size = 4, .pool = 3, .width = 2, .row_gap = 1, .entries = {2, -1, -1, 0, 1}, .kv_lens = {4, 5}};
  EXPECT_THAT(wrong_in(table), IsEmpty());
  EXPECT_THAT(meaning_of(table).pages, ElementsAre(Numbers{2}, Numbers{0, 1}));
  table.kv_lens[0] = 5;
  EXPECT_THAT(wrong_in(table), ElementsAre("entries[1]"));
  table.kv_lens[0] = 9;
  table.entries[4] = 3;
  EXPECT_THAT(wrong_in(table), ElementsAre("kv_lens[0]", "entries[4]"));
}

TEST(TableModel, ReadsCsrAndTokenTables) {
  Table csr{Form::csr, 4, 3};
  csr.indptr = {0, 0, 2};
  csr.indices = {2, 0, 99};
  csr.last_page_len = {-7, 4};
  EXPECT_THAT(meaning_of(csr).kv_lens, ElementsAre(0, 8));
  csr.last_page_len[1] = 0;
  EXPECT_THAT(wrong_in(csr), ElementsAre("last_page_len[1]"));

  Table tokens{
      .form = Form::tokens, .pool = 9, .width = 2, .entries = {-1, -1, 8, 3}, .kv_lens = {2}, .rows = {1}};
  EXPECT_THAT(meaning_of(tokens).pages, ElementsAre(Numbers{8, 3}));
  tokens.rows = {2};
  EXPECT_THAT(wrong_in(tokens), ElementsAre("rows[0]"));
}

TEST(ListModel, TakesEachEntryFromTheBytes) {
  Call call{.requests = {{.q_len = 1, .kv_len = 6, .pages = {2, 0}}}, .lists = KeyLists{}};
  call.placement.paging = Paging{.page_size = 4, .pool_pages = 3};
  const std::string bytes{4, 1, 1,              // The width is 5, and the length is 1 less.
                          0, 3, 2, 1,           // A run of 2 keys starts at key 3.
                          2, 0, 3, 0,           // One entry is the first slot past the pool.
                          2, 3, 5, 0, 0, 1, 0,  // One is these 32 bits.
                          0, 3, 0};             // One is key 3 again.
  ByteChoices choices(bytes);
  const ChosenLists lists = choose_lists(choices, call);
  EXPECT_THAT(lists.indices, ElementsAre(11, 0, 12, 0x01000005, 11));
  EXPECT_THAT(lists.lengths, ElementsAre(4));
  EXPECT_THAT(listed_keys(call, call.requests[0], 0, lists.meant.at(0).at(0)), ElementsAre(3, 4));
}

TEST(JsonMutator, ShrinksByWholeMembers) {
  EXPECT_THAT(
      smaller_json(R"({"a": [1, 22], "b": 3})"),
      ElementsAre(R"({ "b": 3})", R"({"a": [1, 22]})", R"({"a": [1], "b": 3})", R"({"a": [ 22], "b": 3})"));
}

TEST(JsonMutator, KeepsTheSyntaxAndBringsInTheDonorsMembers) {
  DerivedChoices random = seeded();
  int borrowed = 0;
  for (int i = 0; i < 500; ++i) {
    std::string text = R"({"a": [1, {"b": "x,]\""}], "c": true})";
    ASSERT_TRUE(mutate_json(text, R"({"c": false, "d": [2, 3]})", random));
    borrowed += text.find(R"("d": [2, 3])") != std::string::npos ? 1 : 0;
    try {
      parse_json(text);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("twice")) << text;
    }
  }
  EXPECT_GT(borrowed, 0);
}

}  // namespace
}  // namespace attnfuzz::fuzz
