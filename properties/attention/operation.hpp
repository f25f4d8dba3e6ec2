// What properties/operations.cpp needs from attention. properties/operations.hpp describes each function.
#pragma once

#include "harness/worker/worker.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/probing.hpp"
#include "properties/property.hpp"

namespace attnfuzz::attention {

using Property = PropertyOf<Operation>;
using CaseEdit = std::function<void(Case&)>;

std::vector<attnfuzz::Property> properties_of(Operation);
std::vector<DirectedCase> directed_cases(const Contract& contract);
DrawnCase draw_turn(const Contract& contract, const Turn& turn);
TurnPlace turn_place(const Contract& contract, const RunScale& scale, std::int64_t turn, bool has_main);
inline std::optional<Case> thin_case(const Contract& contract, Choices& choices) {
  return Case{{draw_thin_call(choices, contract)}};
}
std::vector<CaseEdit> simpler_cases(const Case& c, const Contract& contract);
std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run);
std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract);
std::vector<attnfuzz::Case> revealing_values(const Case& c, int index);
inline void reseed(Case& c, int step) {
  for (Call& call : c.calls) call.values.seed += step * limits::kCalls;
}
/// Returns a call that differs from `last` in one setting.
Call next_call(Choices& choices, const Contract& contract, Size largest, const Call& last);
Features implied_features(const Contract& contract);
Contract with_every_claim(Contract contract);
const char* claim_needed(const Case& c);
Traits own_traits(const Case& c);
Contract probed(const Contract& stated, const Subject& subject, const WorkerSettings& settings,
                ProbingNotes& notes);

}  // namespace attnfuzz::attention
