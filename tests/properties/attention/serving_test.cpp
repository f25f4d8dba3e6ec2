// The properties that speak of a serving engine.
#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>
#include <rapidcheck/state.h>

#include <filesystem>
#include <map>
#include <set>

#include "harness/attention/judging.hpp"
#include "harness/attention/logical.hpp"
#include "harness/worker/worker.hpp"
#include "oracle/attention/evaluate.hpp"
#include "problem/attention/features_used.hpp"
#include "properties/attention/generate/engine.hpp"
#include "properties/case_gen.hpp"
#include "tests/properties/attention/contracts.hpp"

namespace attnfuzz::attention {
namespace {

/// The exact first column of each row, by sequence, position and head.
using Answers = std::map<std::tuple<int, std::int64_t, int>, double>;

void add_answers(const Call& call, Answers& answers) {
  const LogicalInputs inputs = make_inputs(call);
  const auto requests = views_of(call, inputs);
  const RowSample sample = rows_to_judge(call, {}, INT64_MAX);
  const oracle::Problem problem{
      {.heads = call.heads, .options = call.options, .out_dtype = call.dtype}, requests, sample.rows};
  oracle::evaluate(problem, {}, [&](std::span<const oracle::RowAnswer> rows) {
    for (const oracle::RowAnswer& row : rows) {
      const Request& request = call.requests[row.id.request];
      const std::tuple key{request.sequence, request.position_at(request.kv_len - request.q_len + row.id.row),
                           row.id.head};
      EXPECT_TRUE(answers.emplace(key, row.out[0].value).second);
    }
  });
}

/// The harness judges each call by itself. That shows an equality only because their exact answers are the
/// same.
TEST(Pieces, HaveTheExactAnswersOfTheWhole) {
  for (const std::string property : {"draft-tokens", "chunked-prefill", "micro-batches", "shared-prefix"}) {
    const CaseSource source(general_contract(), 2, {&property, 1});
    std::size_t calls = 0;
    for (int index = 0; index < 12; ++index) {
      const Case c = case_at(source, index);
      Answers whole;
      Answers pieces;
      for (const Call& call : c.calls) add_answers(call, &call == &c.calls.front() ? whole : pieces);
      ASSERT_EQ(pieces.size(), whole.size()) << case_text(c);
      for (const auto& [key, value] : whole)
        ASSERT_NEAR(pieces.at(key), value, 1e-9 * (1 + std::abs(value))) << case_text(c);
      calls += c.calls.size();
    }
    EXPECT_GE(calls, 24U) << property;
  }
}

TEST(TreeNodes, HaveTheExactAnswersOfDecodingAlongTheirPaths) {
  Contract contract = general_contract();
  contract.features =
      contract.features | Features{Feature::tree, Feature::chunk, Feature::fp8_kv, Feature::descale};
  const std::string property = "tree-paths";
  const CaseSource source(contract, 2, {&property, 1});
  int off_the_chain = 0;
  for (int index = 0; index < 12; ++index) {
    const Case c = case_at(source, index);
    Answers tree;
    Answers paths;
    for (const Call& call : c.calls) {
      EXPECT_EQ(call.has_tree(), &call == &c.calls.front());
      add_answers(call, call.has_tree() ? tree : paths);
      for (const Request& request : call.requests)
        off_the_chain += request.position_at(request.kv_len - 1) >= request.kv_len ? 1 : 0;
    }
    for (const auto& [key, value] : paths)
      ASSERT_NEAR(tree.at(key), value, 1e-9 * (1 + std::abs(value))) << case_text(c);
  }
  EXPECT_GT(off_the_chain, 20);
}

struct Served {
  Worker worker;
  std::set<EngineAction::Kind> kinds;
  Features exercised;
  int steps = 0;
  bool reused_a_page = false;
  std::map<std::int32_t, int> page_owners;
};

class Act final : public rc::state::Command<Engine, Served> {
 public:
  explicit Act(EngineAction action) : action_(action) {}

  void checkPreconditions(const Engine& engine) const override { RC_PRE(engine.allows(action_)); }
  void apply(Engine& engine) const override { engine.apply(action_); }
  void show(std::ostream& stream) const override {
    stream << name_of(action_.kind) << ' ' << action_.sequence << ' ' << action_.amount;
  }

  void run(const Engine& engine, Served& served) const override {
    served.kinds.insert(action_.kind);
    if (action_.kind != EngineAction::Kind::execute) return;
    const Case c{{engine.next_call()}};
    validate(c);
    const Outcome outcome = served.worker.run(c);
    if (outcome.failure) RC_FAIL(outcome.failure->detail + "\n" + case_text(c));
    ++served.steps;
    served.exercised = served.exercised | outcome.exercised;
    for (const Request& request : c.calls.front().requests) {
      const int owner = request.sequence_at(0);
      served.reused_a_page |=
          served.page_owners.try_emplace(request.pages.front(), owner).first->second != owner;
    }
  }

 private:
  EngineAction action_;
};

Worker worker_for(const std::string& library, const std::string& name) {
  const std::filesystem::path build =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const Command command{build / "bin/attnfuzz", "worker"};
  int index = 0;
  for (const Listing& listing : list_library(command, build / library)) {
    if (listing.name == name)
      return {{name, "", build / library, index, listing.device, parse_contract(listing.contract)},
              {command}};
    ++index;
  }
  throw std::runtime_error("no such subject");
}

rc::detail::TestResult serve_with(Served& served) {
  const auto next_action =
      [](const Engine& engine) -> rc::Gen<std::shared_ptr<const rc::state::Command<Engine, Served>>> {
    return [engine](const rc::Random& random, int /*size*/) {
      RandomChoices choices(random);
      return rc::shrinkable::just(std::shared_ptr<const rc::state::Command<Engine, Served>>(
          std::make_shared<Act>(engine.draw_action(choices))));
    };
  };
  const auto session = [&] {
    RandomChoices choices(
        random_for(*rc::gen::noShrink(rc::gen::resize(100, rc::gen::arbitrary<std::uint32_t>())), 0));
    served.page_owners.clear();
    rc::state::check(Engine(choices, served.worker.subject().contract.as<Contract>()), served, next_action);
  };
  rc::detail::TestParams params;
  params.seed = 1;
  params.maxSuccess = 25;
  rc::detail::TestListenerAdapter quiet;
  return rc::detail::checkTestable(session, rc::detail::TestMetadata{}, params, quiet);
}

std::string report_of(const rc::detail::TestResult& result) {
  std::ostringstream text;
  rc::detail::printResultMessage(result, text);
  return text.str();
}

TEST(StateMachine, EveryStepOfAnEngineIsRight) {
  for (const char* name : {"mixed", "cascade"}) {
    Served served{worker_for("lib/attnfuzz/libattnfuzz_bundled_cpu.so", name)};
    const rc::detail::TestResult result = serve_with(served);
    EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report_of(result);
    EXPECT_EQ(served.kinds.size(), every<EngineAction::Kind>().size());
    EXPECT_TRUE(served.exercised.has_all({Feature::causal, Feature::shared_pages, Feature::permuted_pages}));
    EXPECT_TRUE(served.reused_a_page);
    EXPECT_GT(served.steps, 50);
  }
}

TEST(StateMachine, CatchesAKernelThatIgnoresThePageTable) {
  Served served{worker_for("test-subjects/page_table_ignored.so", "plain")};
  const rc::detail::TestResult result = serve_with(served);
  ASSERT_TRUE(result.is<rc::detail::FailureResult>()) << report_of(result);
  EXPECT_NE(report_of(result).find("exact"), std::string::npos) << report_of(result);
}

}  // namespace
}  // namespace attnfuzz::attention
