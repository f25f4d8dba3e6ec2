// What properties/operations.cpp needs from the backward pass. Most of it takes attention's forward calls,
// and adds gradients to them.
#pragma once

#include "problem/backward/contract.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::backward {

using CaseEdit = std::function<void(Case&)>;

// These are in generate.cpp.
std::vector<Property> properties_of(Operation);
std::vector<DirectedCase> directed_cases(const Contract& contract);
DrawnCase draw_turn(const Contract& contract, const Turn& turn);
TurnPlace turn_place(const Contract& contract, const RunScale& scale, std::int64_t turn, bool has_main);
std::optional<PlanRules> plan_rules(const Contract& contract, const RunScale& scale);
std::optional<Case> thin_case(const Contract& contract, Choices& choices);
/// A small pass in which a wrong treatment of the feature shows.
Pass directed_case(const Contract& contract, Feature feature);

// These are in vary.cpp.
/// Gives the pass another forward call, and drops what that call does not allow.
Pass with_call(Pass c, Call call);
std::vector<CaseEdit> simpler_cases(const Case& c, const Contract& contract);
void remove_feature(Case& c, Feature feature, const Contract& contract);
std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run);
std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract);
std::vector<attnfuzz::Case> revealing_values(const Case& c, int index);

Contract probed(const Contract& stated, const Subject& subject, const WorkerSettings& settings,
                ProbingNotes& notes);

inline void reseed(Case& c, int step) {
  for (Pass& pass : c.calls) pass.call.values.seed += step * limits::kCalls;
}
inline Features implied_features(const Contract& contract) { return attention::implied_features(contract); }
inline const char* claim_needed(const Case& c) { return attention::claim_needed(forward_of(c)); }
inline Traits own_traits(const Case& c) {
  Traits traits = attention::own_traits(forward_of(c));
  traits.push_back(0x400 + static_cast<unsigned>(c.calls.back().dout.pattern));
  return traits;
}

}  // namespace attnfuzz::backward
