// Faults in FP8, MLA, trees, chunks and cache layouts are caught, shrunk and explained.
#include <gtest/gtest.h>

#include "tests/support/attention.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

struct ServingFault {
  const char* subject;
  Feature needs;
  const char* cause;  ///< The first one's name. Empty if no fault model fits.
};

void PrintTo(const ServingFault& fault, std::ostream* stream) { *stream << fault.subject; }

class ServingFaults : public ProgramTest, public ::testing::WithParamInterface<ServingFault> {};

TEST_P(ServingFaults, AreCaughtWithTheirCause) {
  const ServingFault& fault = GetParam();
  Ran ran = sh(std::string("attnfuzz check --json --cases 80 --fail-fast subjects/faulty_serving.so:") +
               fault.subject);
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  SCOPED_TRACE(ran.out);
  const Field finding = ran.finding();
  EXPECT_TRUE(finding.at("passes_without").as<Features>().has(fault.needs));
  const Field causes = finding.at("explanation").at("causes");
  EXPECT_EQ(causes.size() == 0 ? "" : causes.at(0).at("departures").at(0).at("name").as<std::string>(),
            fault.cause);
  EXPECT_EQ(sh("attnfuzz replay " + finding.at("file").as<std::string>() + " --subject plain").code, 0);
}

class ServingContracts : public ProgramTest {};

TEST_F(ServingContracts, ProbingFindsWhereFp8Stops) {
  write(
      "probed.json",
      R"({"dtypes": ["bf16"], "head_dims": [8, 64], "page_sizes": [16], "probe": ["descale_per_head", "mla"]})");
  Ran ran = sh("attnfuzz contract decode --device cpu --contract probed.json");
  ASSERT_EQ(ran.code, 0) << ran.err;
  const auto found = attention::contract_from(ran.out);
  EXPECT_TRUE(found.features.has_all({Feature::fp8_kv, Feature::descale_per_head, Feature::mla})) << ran.out;
  EXPECT_EQ(found.fp8_head_dims.value_or(Sizes{}).listed, std::vector{64});
  EXPECT_TRUE((found.apart == std::vector{FeaturePair{Feature::fp8_kv, Feature::mla}})) << ran.out;
}

TEST_F(ServingContracts, ThatNoCallCanMeetAreRefused) {
  write("tree.json", R"({"features": ["tree"], "always": ["top_left"]})");
  expect_no_verdict("attnfuzz check plain --contract tree.json", "no call can combine with tree");
  write("cache.json", R"({"always": ["mla_absorbed"], "cache_layouts": ["vllm_v0"]})");
  expect_no_verdict("attnfuzz check plain --contract cache.json", "cannot hold V inside K");
}

INSTANTIATE_TEST_SUITE_P(Planted, ServingFaults,
                         ::testing::ValuesIn(std::vector<ServingFault>{
                             {"e5m2_as_e4m3", Feature::fp8_kv, "other_fp8_type"},
                             {"no_v_descale", Feature::descale, "no_v_descale"},
                             {"no_q_descale", Feature::fp8_qkv, "no_q_descale"},
                             {"scalar_descales", Feature::descale_per_head, "descales_of_first_head"},
                             {"descale_slightly_off", Feature::descale, "scale"},
                             {"no_rope", Feature::mla, "no_rope_columns"},
                             {"scale_of_v", Feature::mla, "scale_of_v_size"},
                             {"absorbed_no_rope", Feature::mla_absorbed, "no_rope_columns"},
                             {"v_after_rope", Feature::mla_absorbed, "v_from_last_columns"},
                             {"tree_as_chain", Feature::tree, "no_tree"},
                             {"first_tree", Feature::tree, ""},
                             {"root_mask_for_all", Feature::tree, ""},
                             {"no_chunk", Feature::chunk, "no_chunk"},
                             {"sliding_chunk", Feature::chunk, "chunk_as_window"},
                             {"groups_of_8", Feature::cache_layout, "k_groups_of_16_bit_cache"},
                             {"slots_before_heads", Feature::cache_layout, "cache_read_as_PSHD"},
                             {"all_k_before_v", Feature::cache_layout, "cache_read_as_P2SHD"}}),
                         [](const auto& instance) { return instance.param.subject; });

}  // namespace
}  // namespace attnfuzz::testing
