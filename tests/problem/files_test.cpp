// Case and contract files, as people write and save them.
#include <gmock/gmock.h>

#include "problem/case.hpp"
#include "problem/contract.hpp"
#include "tests/support/attention.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz {
namespace {

using ::testing::HasSubstr;

const std::string kCase = R"({
  "format": "attnfuzz-case", "version": 1, "note": "a // b, ]",
  "calls": [{
    "compute": {"dtype": "bf16", "heads": {"q": 4, "kv": 2, "qk_size": 64}, "causal": true, "softcap": 0.3,
                "requests": [{"q_len": 2, "kv_len": 18}, {"q_len": 1, "kv_len": 20}]},
    "placement": {"paging": {"page_size": 16, "pool_pages": 5, "table": [[3, 0], [1, 2]]}}
  }]
})";

std::string edited(const std::string& from, const std::string& to, std::string text = kCase) {
  EXPECT_NE(text.find(from), std::string::npos) << from;
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

std::string utf16(const std::string& ascii, bool little_endian) {
  std::string wide;
  for (const char c : ascii) wide += little_endian ? std::string{c, 0} : std::string{0, c};
  return wide;
}

TEST(CaseFile, ReadsWhatItSays) {
  const Case c = parse_case(kCase);
  EXPECT_EQ(c.note, "a // b, ]");
  const Call& call = c.as<attention::Case>().calls.at(0);
  EXPECT_EQ(call.heads, (Heads{4, 2, 64, 64}));
  EXPECT_EQ(call.options, (Options{.causal = true, .softcap = 0.3F}));
  EXPECT_EQ(call.requests.at(1), (Request{.sequence = 1, .q_len = 1, .kv_len = 20, .pages = {1, 2}}));
  EXPECT_THAT(case_text(c), HasSubstr("\"softcap\": 0.3,"));
}

TEST(CaseFile, SurvivesOrdinaryEditing) {
  for (const std::string& text :
       {"\xef\xbb\xbf" + kCase, edited("\n", "\r\n"), edited("  ", "\t"), "\n\n" + kCase + "\n\n",
        "// found in CI\n" + kCase, edited("true,", "true, /* yes */"),
        edited("[1, 2]]", "[1, 2,], /* last */ ]"), edited("18", "18.0"), edited("20", "2e1"),
        edited("18", "\"18\""), edited("true", "\"True\""), edited("true", "1"), edited("bf16", "BF16"),
        edited("0.3,", "0.3, \"scale\": null,"),
        edited(R"("requests": [{"q_len": 2, "kv_len": 18}, {"q_len": 1, "kv_len": 20}])",
               R"("cu_seqlens_q": [0, 2, 3], "cu_seqlens_k": [0, 18, 38])")}) {
    EXPECT_TRUE(parse_case(text) == parse_case(kCase)) << text;
  }
}

TEST(CaseFile, MustBeUtf8) {
  for (const std::string& text : {"\xff\xfe" + utf16(kCase, true), "\xfe\xff" + utf16(kCase, false),
                                  utf16(kCase, true), edited("a // b", "caf\xe9")})
    EXPECT_THAT(error_of(parse_case, text), HasSubstr("is not UTF-8 text; save it as UTF-8"));
}

TEST(CaseFile, IsNotTakenOutOfAMarkdownFence) {
  EXPECT_THAT(error_of(parse_case, "```json\n" + kCase + "\n```\n"), HasSubstr("line 1"));
}

TEST(CaseFile, NamesTheFieldAtFault) {
  const std::vector<std::pair<std::string, std::string>> bad{
      {"", "is empty"},
      {"[]", "is not a case"},
      {std::string(100000, '['), "nested deeper"},
      {kCase.substr(0, 200), "line 5"},
      {edited("true", "True"), "line 4"},
      {edited("\"version\": 1", "\"version\": 99"), "version: is 99"},
      {edited("\"causal\"", "\"casual\""), "did you mean \"causal\"?"},
      {edited("true,", "true, \"causal\": false,"), "\"causal\" appears twice"},
      {edited("true", "\"maybe\""), "compute.causal: must be true or false"},
      {edited("bf16", "fp8"), "compute.dtype: is \"fp8\", but must be one of: fp16, bf16, fp32"},
      {edited("\"kv\": 2", "\"kv\": 3"), "compute.heads.q: is 4, which is not a multiple of the 3 KV heads"},
      {edited("\"kv\": 2", "\"kv\": 0"), "compute.heads.kv: is 0"},
      {edited("64", "4096"), "heads.qk_size: is 4096, but must be from 1 to 1024"},
      {edited("\"q_len\": 1", "\"q_len\": -1"), "requests[1].q_len: is -1"},
      {edited("18", "18.5"), "requests[0].kv_len: must be a whole number"},
      {edited("18", "99999999999999999999"), "requests[0].kv_len: is"},
      {edited(", \"kv_len\": 18", ""), "requests[0]: \"kv_len\" is missing"},
      {edited("0.3", "1e39"), "compute.softcap: must be a number that fp32 holds"},
      {edited("0.3", "-1"), "compute.softcap: must be positive"},
      {edited("0.3", "0.3, \"temperature_len\": 1"), "compute.temperature_len"},
      {edited("0.3", "0.3, \"sinks\": [1]"), "compute.sinks: has 1 entries, but there are 4 query heads"},
      {edited("[1, 2]", "[1, 5]"), "paging.table[1][1]: page id 5 is outside the pool of 5 pages"},
      {edited("[1, 2]", "[-1, 2]"), "paging.table[1][0]: page id -1"},
      {edited("[1, 2]", "[1]"), "paging.table[1]: lists 1 pages, but 20 keys take 2"},
      {edited("[1, 2]", "[3, 2]"), "paging.table[1][0]: page 3 already holds other keys"},
      {edited("\"page_size\": 16", "\"page_size\": 0"), "paging.page_size: is 0"},
      {edited("\"pool_pages\": 5", "\"pool_pages\": 2000000000"),
       "with paging.pool_pages, the buffer spans more than"},
      {edited("{\"paging\"", R"({"q": {"order": ["head"]}, "paging")"), "placement.q.order: must name each"},
      {edited("{\"paging\"", R"({"q": {"pad": {"page": 8}}, "paging")"), "placement.q.pad.page"},
      {edited("{\"paging\"", R"({"out": {"offset": -8}, "paging")"), "placement.out.offset"}};
  for (const auto& [text, words] : bad) EXPECT_THAT(error_of(parse_case, text), HasSubstr(words));
}

TEST(CaseFile, SharesOnlyPagesThatACommonPrefixFills) {
  const auto with_prefix = [](const std::string& length) {
    return edited("[1, 2]", "[3, 2]",
                  edited("20}", R"(20, "prefix": {"sequence": 0, "len": )" + length + "}}"));
  };
  EXPECT_EQ(error_of(parse_case, with_prefix("16")), "no error");
  EXPECT_THAT(error_of(parse_case, with_prefix("15")), HasSubstr("already holds other keys"));
}

/// A case of version 2 whose call computes `more` as well.
std::string case_with(const std::string& more) {
  return R"({"format": "attnfuzz-case", "version": 2, "calls": [{"compute": {"dtype": "fp16",
      "heads": {"q": 3, "qk_size": 32}, "requests": [{"q_len": 1, "kv_len": 7}], )" +
         more + R"(}, "placement": {"paging": {"page_size": 4, "pool_pages": 5, "table": [[3, 1]]}}}]})";
}

TEST(CaseFile, IsAlwaysWrittenAsVersion2) {
  EXPECT_THAT(case_text(parse_case(kCase)), HasSubstr(R"("version": 2)"));
  for (const char* more : {R"("causal": true)", R"("chunk": 4)", R"("tree": {"parents": [-1]})",
                           R"("fp8": {"dtype": "e5m2", "k_descale": 2, "v_descale": [1, 2, 3]})"}) {
    const Case c = parse_case(case_with(more));
    EXPECT_THAT(case_text(c), HasSubstr(R"("version": 2)"));
    EXPECT_TRUE(parse_case(case_text(c)) == c) << more;
  }
}

TEST(CaseFile, NamesTheFieldAtFaultAmongThoseOfVersion2) {
  for (const auto& [more, words] :
       {std::pair{R"("chunk": -1)", "compute.chunk"},
        {R"("tree": {"parents": [-1, 1]})", "tree.parents[1]: must be an earlier node"},
        {R"("tree": {}, "alignment": "top_left")", "compute.tree: cannot be combined with"},
        {R"("fp8": {"dtype": "bf16"})", "fp8.dtype"},
        {R"("fp8": {"dtype": "e4m3", "k_descale": 0})", "fp8.k_descale: must be from"},
        {R"("fp8": {"dtype": "e4m3", "v_descale": [1, 2]})", "there are 3 KV heads"},
        {R"("fp8": {"dtype": "e4m3", "q_descale": 2})", "needs with_q"}})
    EXPECT_THAT(error_of(parse_case, case_with(more)), HasSubstr(words));
}

TEST(CaseFile, HasAVInsideKOnlyIfItFits) {
  const std::string all_of_k = case_with(R"("v_in_k": true)");
  EXPECT_EQ(error_of(parse_case, all_of_k), "no error");
  EXPECT_THAT(error_of(parse_case, edited("32}", R"(32, "v_size": 33})", all_of_k)),
              HasSubstr("compute.v_in_k: needs a qk_size of at least 2, and no larger v_size"));
}

TEST(Contract, LeavesTheUsualUnsaid) {
  const auto contract =
      attention::contract_from(R"({"dtypes": ["bf16"], "head_dims": [128, 64], "features": ["causal"]})");
  EXPECT_TRUE(contract.unstated.empty());
  EXPECT_TRUE(contract.features.has_all(
      {Feature::causal, Feature::packed, Feature::strides, Feature::empty_requests}));
  EXPECT_FALSE(contract.has(Feature::permuted_pages));
  EXPECT_EQ(contract.head_dims.nearest(100), 128);
  EXPECT_EQ(parse_contract("{}")->unstated.text(), "dtypes, head_dims, page_sizes, features");
}

TEST(Contract, KeepsWhatItExcludesWhileItsFeaturesAreOpen) {
  for (const char* text :
       {R"({"without": ["graph"]})", R"({"without": ["permuted_pages"], "max_batch": 1})"}) {
    EXPECT_TRUE(parse_contract(contract_text(parse_contract(text))) == parse_contract(text)) << text;
  }
}

TEST(Contract, NamesTheLineThatACaseBreaks) {
  const std::string whole =
      R"({"dtypes": ["bf16"], "head_dims": [64], "page_sizes": [16], "features": ["causal", "softcap", "gqa", "paged"]})";
  const auto line = [&](const std::string& from, const std::string& to, const std::string& c = kCase) {
    return violation(parse_contract(edited(from, to, whole)), parse_case(c)).value_or("none");
  };
  EXPECT_EQ(line("bf16", "bf16"), "none");
  EXPECT_EQ(line("bf16", "fp16"), "\"dtypes\" lacks bf16");
  EXPECT_EQ(line("[16]", R"({"multiple_of": 256})"), "\"page_sizes\" lacks 16");
  EXPECT_EQ(line("\"gqa\", ", ""), "\"features\" lacks gqa");
  EXPECT_EQ(line("]}", R"(], "without": ["permuted_pages"]})"), "\"without\" has permuted_pages");
  EXPECT_EQ(line("]}", R"(], "max_q_len": 1})"), "\"max_q_len\" is 1, and the case has 2");
  EXPECT_THAT(line("bf16", "bf16", edited("{\"paging\"", R"({"v": {"offset": 4}, "paging")")),
              HasSubstr("\"alignment\" is 16 bytes, and v"));
}

TEST(Contract, NamesTheFieldAtFault) {
  EXPECT_THAT(error_of(parse_contract, R"({"features": ["casual"]})"),
              HasSubstr("features[0]: is \"casual\""));
  EXPECT_THAT(error_of(parse_contract, R"({"head_dims": []})"), HasSubstr("head_dims: must list"));
  EXPECT_THAT(error_of(parse_contract, R"({"alignment": 24})"),
              HasSubstr("alignment: must be a power of two"));
  EXPECT_THAT(error_of(parse_contract, R"({"features": [], "page_sizes": [16]})"),
              HasSubstr("page_sizes: has no meaning"));
}

}  // namespace
}  // namespace attnfuzz
