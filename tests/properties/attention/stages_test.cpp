// The cases that are generated for the bundled subjects with lists, scaled caches and rotary.
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "fuzz/linked_subject.hpp"
#include "harness/attention/logical.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/stages.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/case_gen.hpp"
#include "tests/properties/attention/contracts.hpp"

namespace attnfuzz::attention {
namespace {

class StagedSubject : public ::testing::TestWithParam<std::string_view> {
 protected:
  static Contract own_contract() {
    const auto subjects = fuzz::linked_subjects("attention");
    return contract_from((*std::ranges::find(subjects, GetParam(), &AttnfuzzSubject::name))->contract);
  }

  static void check(const Contract& contract, const DrawnCase& drawn) {
    const auto& c = drawn.c.as<Case>();
    const auto shown = [&] { return drawn.property->name + case_text(c).substr(0, 3000); };
    ASSERT_NO_THROW(validate(c)) << shown();
    if (drawn.property->leaves_contract) return;
    ASSERT_EQ(violation(contract, c).value_or(""), "") << shown();
  }
};

TEST_P(StagedSubject, GetsValidCasesWithEveryFeatureAndFormatOfItsContract) {
  const Contract contract = own_contract();
  const CaseSource source(contract, 1);
  Features used;
  std::set<std::string> formats;
  std::set<std::pair<int, int>> blocks;
  for (int index = 0; index < 400; ++index) {
    const DrawnCase drawn = source.at(index);
    ASSERT_NO_FATAL_FAILURE(check(contract, drawn));
    if (index % 20 == 0) {
      ASSERT_TRUE(parse_case(case_text(drawn.c)) == drawn.c) << index;
    }
    if (drawn.property->leaves_contract) continue;
    used = used | features_used(drawn.c);
    for (const Call& call : drawn.c.as<Case>().calls) {
      if (call.scaled) formats.insert(text_of(call.scaled->format));
      if (call.lists && call.lists->has_blocks())
        blocks.emplace(call.lists->block.rows, call.lists->block.keys);
    }
  }
  EXPECT_EQ((contract.features - used).text(), "");
  for (const ScaledFormat& format : contract.scaled_formats)
    EXPECT_TRUE(formats.contains(text_of(format))) << text_of(format);
  EXPECT_EQ(blocks.size(), contract.list_blocks.size());
}

TEST(FormatSweep, CrossesEachFormatAndHeadSizeWithBothPhasesAndBothOrdersOfTheCache) {
  const Contract contract = contract_from(
      R"({"dtypes": ["bf16"], "head_dims": [80, 128], "page_sizes": [16], "scaled_formats": ["int8", "q4_0"],
          "features": ["gqa", "paged", "scaled_kv"]})");
  // Blocks of 32 do not divide a head of 80.
  ASSERT_EQ(sweep_length(contract), 3);
  std::set<std::tuple<std::string, int, bool, bool>> seen;
  RandomChoices choices(random_for(1, 0));
  for (int number = 0; number < 3; ++number) {
    const auto c = draw_format_sweep(choices, contract, RunScale().usual, 1, number);
    for (const Call& call : c.value_or(Case{}).calls) {
      const PerAxis strides = geometry_of(call, extents_of(call), Tensor::k).strides;
      seen.emplace(text_of(call.scaled->format), call.heads.qk_size, extents_of(call).max_q_len >= 64,
                   strides[Axis::head] > strides[Axis::token]);
    }
  }
  EXPECT_EQ(seen.size(), 12);
}

TEST_P(StagedSubject, GetsValidDraftTokens) {
  const Contract contract = own_contract();
  const std::vector<std::string> only{"draft-tokens"};
  const CaseSource source(contract, 1, only);
  for (int index = 0; index < 300 && !source.properties().empty(); ++index)
    ASSERT_NO_FATAL_FAILURE(check(contract, source.at(index)));
}

TEST_P(StagedSubject, GetsValidCasesFromAFuzzer) {
  const Contract contract = own_contract();
  const CaseSource source(contract, 0);
  for (int seed = 0; seed < 300; ++seed) {
    RandomChoices choices(random_for(5, seed));
    ASSERT_NO_FATAL_FAILURE(check(contract, source.draw(choices, Size::tiny)));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, StagedSubject, ::testing::Values("sparse", "block-sparse", "kvcache"),
                         [](const auto& named) {
                           std::string name(named.param);
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

// A saved case holds only seeds, so a change to any of the following hashes changes what saved cases mean.

std::uint64_t with_bytes(std::uint64_t hash, std::span<const std::byte> bytes) {
  for (const std::byte byte : bytes) hash = mix_bits(hash + static_cast<std::uint64_t>(byte) + 1);
  return hash;
}

Call call_to_pin(int head_size) {
  return {.heads = {2, 2, head_size, head_size},
          .requests = {{.sequence = 0, .q_len = 3, .kv_len = 5}, {.sequence = 4, .q_len = 1, .kv_len = 2}}};
}

TEST(StoredValues, OfEachFormatAreFixed) {
  const std::map<std::string, std::uint64_t> pinned{
      {"int8", 0x1d1ceb78c0f78abe},         {"int8_inline", 0x1d1ceb78c0f78abe},
      {"fp8", 0x49dbd1efc487f124},          {"fp8_inline", 0x49dbd1efc487f124},
      {"mxfp8", 0xfe04653b5876c77c},        {"mxfp4", 0x80c45030a7e41d05},
      {"nvfp4", 0x52218e1747929505},        {"nvfp4_interleaved", 0x52218e1747929505},
      {"q8_0", 0xca45a730b3fca960},         {"q4_0", 0x99180dc6a20fa33c},
      {"flashmla_656", 0x38a3187365436dc1}, {"flashmla_584", 0xf2c36c213b927707},
      {"flashmla_528", 0xfe04653b5876c77c}};
  for (const auto& [name, format] : kNamedFormats) {
    Call call = call_to_pin(192);
    call.scaled = format.has_descale ? Scaled{format, 0.3F, 1.7F} : Scaled{format};
    const StoredInputs stored = make_inputs(call).stored;
    ASSERT_FALSE(stored.v.empty());
    EXPECT_EQ(with_bytes(with_bytes(0, stored.k), stored.v), pinned.at(name)) << name;
  }
}

TEST(StoredValues, BeforeARotationAreFixed) {
  for (const auto& [rotary, pinned] : {std::pair{Rotary{32}, 0xdc8319f824e9f822ULL},
                                       {Rotary{16, true, Angles::any}, 0x908a1306b53ad218ULL}}) {
    Call call = call_to_pin(32);
    call.append = call.options.causal = true;
    call.rotary = rotary;
    const StoredInputs stored = make_inputs(call).stored;
    ASSERT_FALSE(stored.k_new.empty());
    EXPECT_EQ(with_bytes(with_bytes(0, stored.q.bytes()), stored.k_new.bytes()), pinned) << rotary.size;
  }
}

TEST(StoredValues, OfListsAreFixed) {
  Call call = call_to_pin(8);
  call.requests.front().kv_len = 50;
  std::uint64_t hash = 0;
  for (const Gaps gaps : every<Gaps>()) {
    for (const ListLengths lengths : every<ListLengths>()) {
      for (unsigned flags = 0; flags < 16; ++flags) {
        call.lists = {12,
                      flags,
                      gaps,
                      {},
                      lengths,
                      (flags & 1U) != 0,
                      (flags & 2U) != 0,
                      (flags & 4U) != 0,
                      (flags & 8U) != 0 ? ListBlock{2, 3} : ListBlock{}};
        for (const Request& request : call.requests) {
          const KeyList list = key_list(call, request, lists_of(*call.lists, request) - 1);
          hash = with_bytes(hash + list.length, std::as_bytes(std::span(list.entries)));
        }
      }
    }
  }
  EXPECT_EQ(hash, 0xb87605fd01856e1fULL);
}

}  // namespace
}  // namespace attnfuzz::attention
