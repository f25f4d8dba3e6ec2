#include "harness/runner.hpp"

#include <fmt/format.h>

#include "harness/operations.hpp"

#include <algorithm>

namespace attnfuzz {
namespace {

/// A correct subject may copy a whole sparse buffer, or store all the scores of a large call. Running out of
/// memory there says nothing about the machine or about its results.
bool may_exhaust_a_correct_subject(const Case& c) {
  constexpr std::int64_t kLargeWork = std::int64_t{1} << 28;
  constexpr int kLargePool = 1 << 15;
  const auto has_large_pool = [](CallSizes sizes) {
    return sizes.quantities[Quantity::page_id] >= kLargePool;
  };
  return features_used(c).has(Feature::far_offsets) || work_of(c) >= kLargeWork ||
         std::ranges::any_of(sizes_of(c), has_large_pool);
}

void run_session(Session& session, const Case& c, const Contract& contract) {
  try {
    visit_both(c, contract, [&](const auto& body, const auto& own) { run_case(session, body, own); });
  } catch (const SubjectFault& fault) {
    session.outcome.failure = Failure{fault.fault, session.call, fault.detail, fault.expected};
  } catch (const OutOfMemory&) {
    if (!may_exhaust_a_correct_subject(c)) throw;
    session.outcome = {.skipped = true};
  }
  session.note_tuning();
  if (session.teardown && !session.outcome.failed_with(Fault::crash)) {
    session.on_entry(session.call);
    session.teardown();
  }
  session.on_entry(kInHarness);
}

/// Whether a compiler or an autotuner ran in a call whose results the failure is about. An autotuner's trial
/// runs can leave anything in the buffers.
bool is_spoiled_by_tuning(const Session& session) {
  const Outcome& outcome = session.outcome;
  if (!outcome.failure || !session.last_tuned || outcome.ends_worker() ||
      outcome.failed_with(Fault::refusal) || outcome.failed_with(Fault::error))
    return false;
  return outcome.failed_with(Fault::bits_differ) || outcome.failed_with(Fault::inaccurate) ||
         *session.last_tuned == outcome.failure->call;
}

}  // namespace

std::vector<const OperationInfo*> operations_of(const AttnfuzzSubject& subject) {
  std::vector<const OperationInfo*> found;
  const OperationInfo* info = Operations::kInfos.data();
  Operations::for_each([&](auto operation) {
    if (is_implemented_by(operation, subject) && info->base_key == nullptr) found.push_back(info);
    ++info;
  });
  return found;
}

std::string contract_text_of(const AttnfuzzSubject& subject) {
  if (subject.contract != nullptr) return subject.contract;
  const auto marker = operations_of(subject).front()->marker;
  return marker ? fmt::format(R"({{"features": ["{}"]}})", name_of(*marker)) : "{}";
}

Runner::Runner(LoadedSubject subject, Contract contract, Device& device, oracle::Method method)
    : subject_(std::move(subject)), contract_(std::move(contract)), arena_(device), method_(method) {
  const OperationInfo& wanted = contract_.operation();
  const std::string_view key = wanted.base_key != nullptr ? wanted.base_key : wanted.case_key;
  if (const OperationInfo* own = operations_of(*subject_.entry).front(); own->case_key != key)
    throw Error(fmt::format("the subject is {}, but its contract is for {}", own->subject, wanted.subject));
}

Outcome Runner::run(const Case& c, const OnSubjectEntry& on_entry, Observer* observer) {
  if (&c.operation() != &contract_.operation()) return {Failure{Fault::refusal, 0, *violation(contract_, c)}};
  Observer nobody;
  cost_ = {};
  // A session ends at its first failure, so each call of the case may need a warm-up of its own.
  for (int warm_ups = 0, warmed = -1;; ++warm_ups) {
    Session session{subject_, arena_, method_, on_entry, observer != nullptr ? *observer : nobody, cost_};
    run_session(session, c, contract_);
    session.outcome.warm_ups = warm_ups;
    if (!is_spoiled_by_tuning(session) || session.outcome.failure->call <= warmed) return session.outcome;
    warmed = session.outcome.failure->call;
  }
}

Explanation Runner::explain(const Observations& observations) const {
  if (!observations.contains(Purpose::failing)) return {};
  return std::visit([&](const auto& own) { return explain_calls(own, observations, method_.threads); },
                    contract_.body);
}

Outcome rehearse(const Case& c, const Contract& contract,
                 const std::function<void(const GuardedTensors&)>& visit, const AttnfuzzSubject* subject) {
  const LoadedSubject loaded{subject != nullptr ? subject : &kIdleSubject};
  const std::unique_ptr<Device> device = open_cpu();
  Arena arena(*device);
  const OnSubjectEntry on_entry = [](int) {};
  Observer observer{.rehearse = visit};
  CaseCost cost;
  Session session{loaded, arena, {}, on_entry, observer, cost};
  run_session(session, c, contract);
  return session.outcome;
}

}  // namespace attnfuzz
