// An exported call with stages must mean to `judge` what it means to `check`.
#include "driver/attention/export.hpp"
#include "harness/attention/stages/gather.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "tests/recording/commands.hpp"

namespace attnfuzz::recording::test {
namespace {

std::string contract_path(const std::string& name) {
  return ATTNFUZZ_SOURCE_DIR "/.ci/contracts/" + name + ".json";
}

/// Returns the values of one request's Q, K and V, times their descales.
std::vector<float> operands_of(const oracle::RequestInputs& request, const Heads& heads) {
  std::vector<float> all;
  const auto add = [&](const TensorView& view, std::int64_t tokens, int count, int columns,
                       float oracle::Descale::* descale) {
    for (std::int64_t n = 0; n < tokens * count; ++n) {
      const float factor = request.descales.of(static_cast<int>(n % count) / (count / heads.kv)).*descale;
      for (int c = 0; c < columns; ++c) all.push_back(view.at(n / count, n % count, c) * factor);
    }
  };
  add(request.q, request.q_len, heads.q, heads.qk_size, &oracle::Descale::q);
  add(request.k, request.kv_len, heads.kv, heads.qk_size, &oracle::Descale::k);
  add(request.v, request.kv_len, heads.kv, heads.v_size, &oracle::Descale::v);
  return all;
}

void expect_same_meaning(const Call& drawn, const attention::Contract& contract) {
  const Call given = attention::plainly_placed(drawn);
  SCOPED_TRACE(describe(given));
  const LogicalInputs inputs = make_inputs(given);
  const Gathered plain = given.lists ? gathered(given, inputs) : Gathered{given, inputs};
  const Semantics wanted = with_stages({}, given, inputs);
  const auto requests = views_of(plain.call, plain.inputs);
  const Recording read = Recording::read(attention::archive_of(drawn, contract), {.inputs_only = true});
  ASSERT_EQ(read.semantics().heads, given.heads);
  EXPECT_EQ(read.semantics().options, plain.call.options);
  EXPECT_EQ(read.semantics().conventions, contract.conventions);
  EXPECT_EQ(read.semantics().scaled.has_value(), wanted.scaled.has_value());
  EXPECT_EQ(read.semantics().is_q_rotated, wanted.is_q_rotated);
  ASSERT_EQ(read.requests().size(), requests.size());
  for (std::size_t b = 0; b < requests.size(); ++b)
    ASSERT_TRUE(operands_of(read.requests()[b], given.heads) == operands_of(requests[b], given.heads)) << b;
}

/// `changes` are keys that amend the contract.
void expect_same_meanings(const std::string& name, const std::string& changes, int cases) {
  const std::string text = amended_contract(read_file(contract_path(name)), changes);
  auto contract = attention::completed(parse_contract(text).as<attention::Contract>());
  contract.max_work = 2'000'000;
  const std::vector<Call> plain = attention::plain_calls(contract);
  Features used;
  for (int index = 0; index < cases; ++index) {
    const Call call = attention::draw_exported(contract, plain, 1, index);
    expect_same_meaning(call, contract);
    used = used | features_used(call);
  }
  const Features wanted = (kStageFeatures | Features{Feature::descale_per_request}) & contract.features;
  EXPECT_EQ((wanted - used).text(), Features().text());
}

TEST(ExportedLists, KeepTheirMeaningUnderMasksAndInADenseForm) {
  const std::string features =
      R"("features": ["causal", "window", "gqa", "packed", "paged", "key_lists", "topk_length"])";
  expect_same_meanings("block-sparse", R"({"always": ["key_lists"], )" + features + "}", 20);
  expect_same_meanings("block-sparse",
                       R"({"always": ["key_lists"], "form": "bhsd", "lengths": [], )" + features + "}", 20);
}

class ExportedStages : public Judge, public ::testing::WithParamInterface<const char*> {};

TEST_P(ExportedStages, MeanWhatTheirCasesDo) { expect_same_meanings(GetParam(), "{}", 60); }

TEST_P(ExportedStages, PassWithRightOutputsOnly) {
  expect(
      R"(sed 's/"max_work": [0-9]*/"max_work": 2000000/' )" + contract_path(GetParam()) + " > contract.json",
      0);
  expect("attnfuzz export calls --cases 8 --contract contract.json", 0);
  const std::vector<Source> cases = cases_in("calls");
  for (const Source& source : cases) save_beside(source, answer(source));
  expect("attnfuzz judge calls", 0, {"8 recordings", "passed"});
  for (const Source& source : cases)
    save_beside(source, answer(source, [](Options& options) { options.softcap = 0.25; }));
  expect("attnfuzz judge calls", 1);
}

INSTANTIATE_TEST_SUITE_P(Each, ExportedStages, ::testing::Values("sparse", "block-sparse", "kvcache"));

}  // namespace
}  // namespace attnfuzz::recording::test
