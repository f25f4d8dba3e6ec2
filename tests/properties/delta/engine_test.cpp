// The delta rule's serving engine as a state machine, against a plain record of what each slot holds.
#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>
#include <rapidcheck/state.h>

#include <map>
#include <set>
#include <sstream>

#include "problem/contract.hpp"
#include "properties/case_gen.hpp"
#include "properties/delta/engine.hpp"

namespace attnfuzz::delta {
namespace {

using ActionKind = EngineAction::Kind;

/// The tokens that a state has seen. Each token that is ever run has a number of its own, so a state that has
/// seen a rejected token differs from the right one.
using History = std::vector<int>;

/// What the sessions have reached between them.
struct Reached {
  std::set<ActionKind> kinds;
  int calls = 0;
  int reused_slots = 0;
  int after_rollbacks = 0;  ///< Sequences that went on after some of their tokens were rejected.
};

/// Follows the actions and the calls as a client and a kernel would, with no knowledge of the engine.
class SlotLedger {
 public:
  explicit SlotLedger(Reached& reached) : reached_(reached) {}

  void note(const EngineAction& action) {
    reached_.kinds.insert(action.kind);
    if (action.kind == ActionKind::admit) {
      clients_[admitted_++].prompt = action.amount;
    } else if (action.kind == ActionKind::free) {
      clients_.erase(action.request);
    } else if (action.kind == ActionKind::accept) {
      Client& client = clients_.at(action.request);
      const int kept = std::min<int>(action.amount, std::ssize(client.drafted));
      client.was_rolled_back = kept < std::ssize(client.drafted);
      client.kept.insert(client.kept.end(), client.drafted.begin(), client.drafted.begin() + kept);
      client.drafted.clear();
    } else if (action.kind == ActionKind::execute) {
      for (const auto& [id, client] : clients_) RC_ASSERT(!client.waiting.has_value());
    } else {
      clients_.at(action.request).waiting = action;
    }
  }

  void run(const Call& call) {
    ++reached_.calls;
    for (const Sequence& sequence : call.sequences) run(call, sequence);
  }

 private:
  struct Client {
    int prompt = 0;
    History kept;
    History drafted;
    std::optional<EngineAction> waiting;
    bool was_rolled_back = false;
  };

  void run(const Call& call, const Sequence& sequence) {
    Client& client = clients_.at(sequence.id);
    const EngineAction asked = std::exchange(client.waiting, std::nullopt).value();
    RC_ASSERT(sequence.len >= 1 && sequence.len <= asked.amount);
    RC_ASSERT(sequence.start == std::ssize(client.kept));
    RC_ASSERT((asked.kind == ActionKind::chunk) == (sequence.start + sequence.len <= client.prompt));
    for (const int slot : sequence.slots) claim(slot, sequence.id);

    const int first = call.pool ? sequence.first_slot() : sequence.id;
    History history = sequence.is_new ? History{} : states_[first];
    RC_ASSERT(history == client.kept);
    reached_.after_rollbacks += std::exchange(client.was_rolled_back, false) ? 1 : 0;
    const bool is_draft = asked.kind == ActionKind::draft && sequence.len > 1;
    for (int token = 0; token < sequence.len; ++token) {
      history.push_back(tokens_);
      (is_draft ? client.drafted : client.kept).push_back(tokens_++);
      states_[call.pool && call.pool->drafts > 0 ? sequence.slots.at(token) : first] = history;
    }
  }

  /// A slot passes to another request only once its owner has been freed.
  void claim(int slot, int id) {
    int& owner = owners_.try_emplace(slot, id).first->second;
    if (owner == id) return;
    RC_ASSERT(!clients_.contains(owner));
    owner = id;
    ++reached_.reused_slots;
  }

  Reached& reached_;
  std::map<int, Client> clients_;
  std::map<int, History> states_;  ///< By slot or, without a pool, by request.
  std::map<int, int> owners_;
  int admitted_ = 0;
  int tokens_ = 0;
};

struct Deployment {
  const Contract& contract;
  SlotLedger ledger;
  void (*spoil)(Sequence&);  ///< If set, it plants a fault in each sequence that the engine makes.
};

using EngineCommand = rc::state::Command<Engine, Deployment>;

class Step final : public EngineCommand {
 public:
  explicit Step(EngineAction action) : action_(action) {}

  void checkPreconditions(const Engine& engine) const override { RC_PRE(engine.allows(action_)); }
  void apply(Engine& engine) const override { engine.apply(action_); }
  void show(std::ostream& stream) const override {
    stream << name_of(action_.kind) << ' ' << action_.request << ' ' << action_.amount;
  }

  void run(const Engine& engine, Deployment& deployment) const override {
    if (action_.kind == ActionKind::execute) {
      Case c{engine.next_calls()};
      validate(c);
      RC_ASSERT(violation(deployment.contract, c).value_or("").empty());
      for (Call& call : c.calls) {
        if (deployment.spoil != nullptr) std::ranges::for_each(call.sequences, deployment.spoil);
        deployment.ledger.run(call);
      }
    }
    deployment.ledger.note(action_);
  }

 private:
  EngineAction action_;
};

/// Returns RapidCheck's report of a failure, or nothing.
std::string failure_in_sessions(const std::string& members, Reached& reached,
                                void (*spoil)(Sequence&) = nullptr) {
  const auto contract = parse_contract(R"({"head_dims": [16], )" + members + "}").as<Contract>();
  const auto next_step = [](const Engine& engine) -> rc::Gen<std::shared_ptr<const EngineCommand>> {
    return [engine](const rc::Random& random, int /*size*/) {
      RandomChoices choices(random);
      return rc::shrinkable::just(
          std::shared_ptr<const EngineCommand>(std::make_shared<Step>(engine.draw_action(choices))));
    };
  };
  const auto session = [&] {
    RandomChoices choices(
        random_for(*rc::gen::noShrink(rc::gen::resize(100, rc::gen::arbitrary<std::uint32_t>())), 0));
    Deployment deployment{contract, SlotLedger(reached), spoil};
    rc::state::check(Engine(choices, contract, Size::tiny), deployment, next_step);
  };
  rc::detail::TestParams params;
  params.seed = 1;
  params.maxSuccess = 25;
  params.disableShrinking = spoil != nullptr;
  rc::detail::TestListenerAdapter quiet;
  const auto result = rc::detail::checkTestable(session, rc::detail::TestMetadata{}, params, quiet);
  std::ostringstream report;
  if (!result.is<rc::detail::SuccessResult>()) rc::detail::printResultMessage(result, report);
  return report.str();
}

constexpr const char* kWithDrafts =
    R"("features": ["delta", "state_pool", "pooled_prefill", "drafts", "has_initial_state"])";

TEST(DeltaEngine, StartsEverySequenceFromExactlyTheTokensThatItKept) {
  for (const char* members :
       {kWithDrafts,
        R"("features": ["delta"], "always": ["state_pool", "drafts"], "null_slot": 0, "max_batch": 2)"}) {
    Reached reached;
    EXPECT_EQ(failure_in_sessions(members, reached), "");
    EXPECT_EQ(reached.kinds.size(), every<ActionKind>().size());
    EXPECT_GT(reached.reused_slots, 0);
    EXPECT_GT(reached.after_rollbacks, 0);
  }
}

TEST(DeltaEngine, AlsoServesAKernelWithoutDraftsOrWithoutAPool) {
  for (const char* members :
       {R"("features": ["delta", "state_pool"])", R"("features": ["delta"], "without": ["packed"])"}) {
    Reached reached;
    EXPECT_EQ(failure_in_sessions(members, reached), "");
    EXPECT_GT(reached.calls, 50);
    EXPECT_FALSE(reached.kinds.contains(ActionKind::draft));
  }
}

TEST(DeltaEngine, WouldBeCaughtIfItForgotARollbackOrKeptAStaleSlot) {
  for (const auto spoil :
       {+[](Sequence& one) { one.accepted = 1; }, +[](Sequence& one) { one.is_new = false; }}) {
    Reached reached;
    EXPECT_NE(failure_in_sessions(kWithDrafts, reached, spoil).find("history == client.kept"),
              std::string::npos);
  }
}

}  // namespace
}  // namespace attnfuzz::delta
