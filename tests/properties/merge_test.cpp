// Merge cases, their generators and their oracle, without a worker.
#include <gmock/gmock.h>

#include <iostream>
#include <random>

#include "harness/merge/run.hpp"
#include "oracle/merge/row.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/case.hpp"
#include "properties/property.hpp"
#include "support/error.hpp"
#include "tests/faulty/merge_models.hpp"

namespace attnfuzz {
namespace {

constexpr std::array kMergeContracts{
    R"({"features": ["merge"]})",
    R"({"features": ["merge", "lse", "plus_infinity", "dirty_empty", "fp32_partials"], "alignment": 1,
        "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 1024}, "strided_columns": true, "strided_lse": true})",
    R"({"features": ["merge", "plus_infinity", "fp32_partials"], "always": ["lse"], "without": ["one_empty", "stream"],
        "dtypes": ["fp16", "fp32"], "head_dims": [3, 72], "max_tokens": 2, "max_heads": 1, "alignment": 64,
        "strided_lse": true, "lse_base": "2", "lse_layout": "th", "empty_lse": "+inf"})"};

Case merge_case(const std::string& members) {
  return parse_case(R"({"format": "attnfuzz-case", "version": 2, "merge": {)" + members + "}}");
}

template <class Action>
std::string complaint_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(MergeCases, StayInsideTheirContractsCoverThemAndSurviveTheirFiles) {
  for (const char* text : kMergeContracts) {
    const Contract contract = parse_contract(text);
    EXPECT_EQ(parse_contract(contract_text(contract)), contract);
    const CaseSource source(contract, 3);
    Features directed;
    for (int i = 0; i < 250; ++i) {
      const Case c = source.at(i).c;
      ASSERT_EQ(parse_case(case_text(c)), c);
      ASSERT_EQ(violation(contract, c), std::nullopt) << case_text(c);
      if (i < std::ssize(contract.features.members())) directed = directed | features_used(c);
    }
    EXPECT_EQ(directed.text(), contract.features.text());
  }
}

TEST(MergeCases, AndTheirValuesNeverChange) {
  const Contract contract = parse_contract(kMergeContracts[1]);
  const CaseSource source(contract, 1);
  std::uint64_t of_cases = 0;
  for (int i = 0; i < 200; ++i) {
    for (const char letter : case_text(source.at(i).c))
      of_cases = mix_bits(of_cases + static_cast<unsigned char>(letter));
  }
  EXPECT_EQ(of_cases, 4157278406525603710U);
  std::uint64_t of_values = 0;
  for (const char* pattern : {"uniform", "weights", "opposite"}) {
    const Case c =
        merge_case(R"("tokens": 9, "heads": 3, "head_dim": 5, "dtype": "fp32", "values": {"seed": 7,
        "lse_level": -3, "empty": ["neither", "a", "b", "both"], "empty_lse": ["-inf", "+inf"], "pattern": ")" +
                   std::string(pattern) + "\"}");
    for (const DenseTensor& tensor : MergeTensors(*c.merge, contract).all) {
      for (const std::byte byte : tensor.bytes())
        of_values = mix_bits(of_values + std::to_integer<int>(byte));
    }
  }
  EXPECT_EQ(of_values, 868865175569087386U);
}

TEST(MergeCases, NameTheFieldThatTheyRefuse) {
  for (const auto& [members, words] :
       {std::pair{R"("tokens": -1)", "merge.tokens"},
        {R"("tokens": 70000, "heads": 70000)", "merge.tokens"},
        {R"("tokens": 1, "head_dim": 0)", "merge.head_dim"},
        {R"("tokens": 1, "dtype": "fp32", "fp32_partials": true)", "merge.fp32_partials"},
        {R"("tokens": 1, "values": {"empty": []})", "merge.values.empty"},
        {R"("tokens": 1, "values": {"lse_gap": -1})", "merge.values.lse_gap"},
        {R"("tokens": 1, "placement": {"launch": "graph"})", "merge.placement.launch"},
        {R"("tokens": 1, "placement": {"lse": {"offset": 4}})", "merge.placement.lse"},
        {R"("tokens": 1, "placement": {"a": {"order": ["head", "token"]}})", "merge.placement.a.order"},
        {R"("tokens": 1, "placement": {"a_lse": {"pad": {"column": 1}}})",
         "merge.placement.a_lse.pad.column"},
        {R"("tokens": 9, "placement": {"b": {"pad": {"token": 100000000}}})", "merge.placement.b: spans"}}) {
    EXPECT_THAT(complaint_of([text = members] { merge_case(text); }), ::testing::HasSubstr(words));
  }
  for (const auto& [text, words] :
       {std::pair{R"({"features": ["merge", "causal"]})", "causal cannot be said"},
        {R"({"features": ["both_empty"]})", "with the feature merge"},
        {R"({"features": ["merge"], "page_sizes": [4]})", "page_sizes"}}) {
    EXPECT_THAT(complaint_of([given = text] { parse_contract(given); }), ::testing::HasSubstr(words));
  }
}

TEST(MergeCases, AreOnlyForSubjectsThatMerge) {
  const Case c = merge_case(R"("tokens": 3, "heads": 2, "values": {"empty": ["b"], "empty_lse": ["+inf"]})");
  EXPECT_EQ(describe(*c.merge), "a merge of 3 tokens, 2 heads of 64, bf16, b empty (LSE +inf, output zeros)");
  EXPECT_EQ(violation(parse_contract(kMergeContracts[0]), c), "\"features\" lacks plus_infinity");
  EXPECT_THAT(violation(parse_contract("{}"), c).value(), ::testing::HasSubstr("does not merge"));
  // What lies past the end of an older library's structure is no function.
  const AttnfuzzSubject older{.abi_minor = 0,
                              .device = ATTNFUZZ_CPU,
                              .merge = [](const AttnfuzzMerge*, AttnfuzzReason*) { return ATTNFUZZ_OK; }};
  EXPECT_FALSE(merges(older));
}

TEST(MergeOracle, GivesWhatCanBeWorkedOutByHand) {
  for (const oracle::Precision precision : {oracle::Precision::fp64, oracle::Precision::exact}) {
    const auto answer = [&](const oracle::PartRow& a, const oracle::PartRow& b,
                            Conventions conventions = {}) {
      return oracle::merge_answer(a, b, conventions, Dtype::fp32, precision);
    };
    const auto in_base_2 = answer({3, {10}}, {1, {5}}, {LseBase::two});
    EXPECT_NEAR(in_base_2.out[0].value, 9, 1e-14);
    EXPECT_NEAR(in_base_2.lse.value, std::log2(10.0), 1e-14);
    EXPECT_NEAR(answer({0, {4}}, {std::log(3.0), {8}}).out[0].value, 7, 1e-14);
    const auto one = answer({INFINITY, {NAN}}, {-5, {2}});
    EXPECT_EQ(one.out[0].value, 2);
    EXPECT_FALSE(one.out[0].admits(2.0001));
    EXPECT_EQ(one.lse.value, -5);
    const auto none = answer({INFINITY, {NAN}}, {-INFINITY, {7}});
    EXPECT_TRUE(none.out[0].admits(0) && none.lse.admits(-INFINITY));
    EXPECT_FALSE(none.out[0].admits(1e-40) || none.lse.admits(INFINITY));
    EXPECT_FALSE(answer({NAN, {1}}, {0, {1}}).out[0].judged);
  }
}

/// Rows of one column, at every scale and distance.
class HostileParts {
 public:
  std::array<oracle::PartRow, 2> next(Dtype dtype) {
    const float top = pick(4) == 0 ? 0 : scaled(-3, 24);
    const float lower =
        pick(8) == 0 ? -INFINITY : top - (pick(8) == 0 ? 0 : std::abs(scaled(-8, pick(8) == 0 ? 100 : 8)));
    const int size = pick(4) != 0 ? 0 : dtype == Dtype::fp16 ? pick(36) - 22 : pick(250) - 135;
    const float a = round_to(dtype, scaled(size, size + 1));
    const float b = pick(4) == 0 ? -a : pick(3) == 0 ? 0 : round_to(dtype, scaled(size - 12, size + 1));
    std::array parts{oracle::PartRow{top, {a}}, oracle::PartRow{lower, {b}}};
    if (pick(2) == 0) std::swap(parts[0].values, parts[1].values);
    if (pick(2) == 0) std::swap(parts[0], parts[1]);
    return parts;
  }
  int pick(int count) { return static_cast<int>((random_() >> 4U) % count); }

 private:
  float scaled(int low, int high) {
    const auto digits = static_cast<float>(pick(1 << 25) - (1 << 24));
    return std::ldexp(digits, low + pick(high - low) - 24);
  }

  std::mt19937 random_{1};
};

TEST(MergeOracle, AgreesWithMultiprecision) {
  HostileParts hostile;
  for (int i = 0; i < 300; ++i) {
    const auto [a, b] = hostile.next(Dtype::fp32);
    const Conventions conventions{i % 2 == 0 ? LseBase::e : LseBase::two};
    const auto fast = oracle::merge_answer(a, b, conventions, Dtype::fp32);
    const auto exact = oracle::merge_answer(a, b, conventions, Dtype::fp32, oracle::Precision::exact);
    EXPECT_LE(fast.out[0].error(exact.out[0].value), 0x1p-27 * exact.out[0].bound);
    EXPECT_LE(fast.lse.error(exact.lse.value), 0x1p-27 * exact.lse.bound);
  }
}

TEST(MergeOracle, PassesEveryRightModel) {
  const char* trials = std::getenv("ATTNFUZZ_TRIALS");
  const int rows = trials != nullptr ? std::stoi(trials) : 8000;
  HostileParts hostile;
  for (const Dtype dtype : kWideDtypes.members()) {
    Tally of_out;
    Tally of_lse;
    for (int i = 0; i < rows; ++i) {
      faulty::MergeModel model;
      model.form = static_cast<faulty::MergeForm>(hostile.pick(4));
      model.base_2 = hostile.pick(2) == 0;
      model.noise = hostile.pick(4) == 0 ? 0 : hostile.pick(1 << 27);
      const auto [a, b] = hostile.next(hostile.pick(3) == 0 && dtype != Dtype::fp16 ? Dtype::fp32 : dtype);
      const auto answer = oracle::merge_answer(a, b, {model.base_2 ? LseBase::two : LseBase::e}, dtype);
      const float lse = model.weigh(a.lse, b.lse);
      const float out = round_to(dtype, model.value(a.values[0], b.values[0]));
      ASSERT_TRUE(count_in(of_out, answer.out[0], out) && count_in(of_lse, answer.lse, lse))
          << "form " << static_cast<int>(model.form) << ", LSEs " << a.lse << " and " << b.lse << ", values "
          << a.values[0] << " and " << b.values[0] << ": got " << out << " and " << lse;
    }
    EXPECT_GT(of_out.judged, rows / 2);
    EXPECT_GT(of_lse.judged, rows / 2);
    std::cout << name_of(dtype) << ": the output reaches " << of_out.worst_ratio << " of its bound, the LSE "
              << of_lse.worst_ratio << '\n';
  }
}

}  // namespace
}  // namespace attnfuzz
