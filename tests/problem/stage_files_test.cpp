// Lists, scaled caches and rotary in the files of cases and contracts.
#include <gmock/gmock.h>

#include "tests/support/attention.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz {
namespace {

using ::testing::HasSubstr;

struct Staged {
  std::string compute;
  std::string placement = "";
  std::string sizes = R"("qk_size": 64)";

  std::string text() const {
    return R"({"format": "attnfuzz-case", "version": 2, "calls": [{"compute": {"dtype": "bf16",
        "requests": [{"q_len": 2, "kv_len": 7}], "heads": {"q": 2, )" +
           sizes + "}, " + compute + R"(}, "placement": {)" + placement + "}}]}";
  }
};

const std::string kFourSlots = R"("paging": {"page_size": 4})";

TEST(StagedCase, IsUnchangedByBeingSaved) {
  std::vector<Staged> all{
      {R"("scaled": {"format": "nvfp4", "k_descale": 0.3, "v_descale": 1.7})"},
      {R"("scaled": {"format": {"code": "uint4", "block": 8, "scale": "e8m0", "place": "after_codes",
          "wide_columns": 16, "powers_of_two": true, "has_descale": true}})"},
      {R"("lists": {"width": 5, "seed": 9, "gaps": "leading", "invalid": "huge", "lengths": "per_row",
          "repeats": true, "sorted": true, "empty_rows": true, "block_rows": 2, "block_keys": 3})",
       R"("with_max_logits": true)"},
      {R"("append": true, "rotary": {"size": 32, "interleaved": true, "angles": "any"})",
       R"("form": "bshd", "left_pad": 3, "spare_requests": 2)"}};
  for (const auto& [name, format] : kNamedFormats) {
    all.push_back({std::string(R"("scaled": {"format": ")") + name + "\"}", kFourSlots, R"("qk_size": 192)"});
    EXPECT_EQ(attention::case_from(all.back().text()).calls.at(0).scaled.value().format, format);
    EXPECT_THAT(case_text(parse_case(all.back().text())), HasSubstr(name));
  }
  for (const Staged& staged : all) {
    const Case c = parse_case(staged.text());
    EXPECT_TRUE(parse_case(case_text(c)) == c) << staged.compute;
  }
  EXPECT_EQ(attention::case_from(all[1].text()).calls.at(0).scaled.value().format,
            (ScaledFormat{Code::uint4, 8, ScaleType::e8m0, ScalePlace::after_codes, 16, true, true}));
  EXPECT_EQ(
      attention::case_from(all[2].text()).calls.at(0).lists,
      (KeyLists{5, 9, Gaps::leading, InvalidEntry::huge, ListLengths::per_row, true, true, true, {2, 3}}));
  EXPECT_EQ(attention::case_from(all[3].text()).calls.at(0).rotary, (Rotary{32, true, Angles::any}));
}

TEST(StagedCase, NamesTheFieldAtFault) {
  const auto scaled = [](const std::string& name) { return R"("scaled": {"format": ")" + name + "\"}"; };
  const std::vector<std::pair<Staged, std::string>> bad{
      {{scaled("mxfp4"), "", R"("qk_size": 48)"},
       "heads.qk_size: is 48, which the format's block of 32 does not divide"},
      {{scaled("q8_0"), "", R"("qk_size": 64, "v_size": 40)"}, "heads.v_size: is 40, which"},
      {{scaled("flashmla_656")}, "heads.qk_size: is 64, but 64 columns of the format are bf16"},
      {{scaled("flashmla_656"), "", R"("qk_size": 128)"},
       "heads.qk_size: is 128 less 64 bf16 columns, which"},
      {{R"("scaled": {"format": {"code": "e2m1", "scale": "fp32"}})", "", R"("qk_size": 7)"},
       "block of odd size"},
      {{scaled("q5_0")}, "scaled.format: is \"q5_0\""},
      {{R"("scaled": {})"}, "scaled: \"format\" is missing"},
      {{scaled("flashmla_584"), "", R"("qk_size": 128)"},
       "placement.paging: scales at a page's end need pages"},
      {{scaled("nvfp4_interleaved"), R"("paging": {"page_size": 6})"},
       "placement.paging: interleaved scales"},
      {{R"("scaled": {"format": "int8", "k_descale": 2})"}, "scaled.k_descale: is not part of this format"},
      {{R"("scaled": {"format": "nvfp4", "v_descale": 0})"}, "scaled.v_descale: must be from"},
      {{R"("lists": {"width": 0})"}, "compute.lists.width: is 0"},
      {{R"("lists": {"width": 4, "block_keys": 0})"}, "compute.lists.block_keys: is 0"},
      {{R"("causal": true)", R"("with_max_logits": true)"}, "placement.with_max_logits: needs lists"},
      {{R"("rotary": {"size": 32})"}, "compute.rotary: needs append"},
      {{R"("append": true, "rotary": {"size": 31})"}, "compute.rotary.size: must be even"},
      {{R"("append": true, "rotary": {"size": 66})"}, "compute.rotary.size: is 66"},
      {{R"("causal": true)", R"("left_pad": 1)"}, "placement.form: must be dense"},
      {{R"("append": true, "lists": {"width": 4})"}, "cannot combine key_lists with append"},
      {{R"("fp8": {"dtype": "e4m3"}, )" + scaled("int8")}, "cannot combine scaled_kv with fp8_kv"},
      {{R"("append": true, "rotary": {"size": 32}, )" + scaled("int8")},
       "cannot combine scaled_kv with rotary"},
      {{R"("causal": true)", R"("form": "bshd", "left_pad": 1, )" + kFourSlots},
       "cannot combine cache_leftpad with paged"}};
  for (const auto& [staged, words] : bad) EXPECT_THAT(error_of(parse_case, staged.text()), HasSubstr(words));
}

std::string staged_contract(const std::string& more) {
  return R"({"dtypes": ["bf16"], "head_dims": [48, 80], )" + more + "}";
}

TEST(StagedContract, IsUnchangedByBeingSaved) {
  for (const char* more :
       {R"("features": [], "scaled_formats": ["nvfp4", {"code": "int8", "block": 8, "scale": "fp16"}])",
        R"("features": ["topk_length_per_row", "list_gaps", "max_logits"], "always": ["key_lists"],
           "list_widths": [64, 2048], "any_invalid_index": true, "sinks_in_lse": false)",
        R"("features": [], "always": ["block_lists"], "list_blocks": [[16, 16], [1, 8]])",
        R"("features": ["partial_rotary", "cache_leftpad", "cache_batch_idx"], "form": "bshd")"}) {
    const Contract contract = parse_contract(staged_contract(more));
    EXPECT_FALSE((contract->features & kStageFeatures).empty()) << more;
    EXPECT_TRUE(parse_contract(contract_text(contract)) == contract) << more;
  }
}

TEST(StagedContract, NamesTheFieldAtFault) {
  for (const auto& [more, words] :
       {std::pair{R"("scaled_formats": ["int8", "int3"])", "scaled_formats[1]: is \"int3\""},
        {R"("scaled_formats": [{"code": "int8"}])", "scaled_formats[0]: \"scale\" is missing"},
        {R"("scaled_formats": [{"code": "int8", "scale": "bf16"}])", "scaled_formats[0].scale: is \"bf16\""},
        {R"("scaled_formats": ["nvfp4", "q8_0"])", "scaled_formats[1]: has a block that divides none"},
        {R"("features": ["scaled_kv"])", "scaled_kv needs a list of \"scaled_formats\""},
        {R"("list_blocks": [[16]])", "list_blocks[0]: must be a number of rows and a number of keys"},
        {R"("list_blocks": [[1, 1]])", "list_blocks[0]: is no block"},
        {R"("always": ["append", "key_lists"])", "always: has append and key_lists"},
        {R"("features": ["cache_leftpad"])", "cache_leftpad needs a dense \"form\""}})
    EXPECT_THAT(error_of(parse_contract, staged_contract(more)), HasSubstr(words));
}

}  // namespace
}  // namespace attnfuzz
