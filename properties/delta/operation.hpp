// What properties/operations.cpp needs from the delta rule. properties/operations.hpp describes each
// function.
#pragma once

#include "harness/worker/worker.hpp"
#include "properties/probing.hpp"
#include "properties/property.hpp"

namespace attnfuzz::delta {

std::vector<Property> properties_of(Operation operation);
/// Has a case for each feature and type, and one with more heads in all than CUDA's limit on a grid's height.
std::vector<DirectedCase> directed_cases(const Contract& contract);
DrawnCase draw_turn(const Contract& contract, const Turn& turn);

std::vector<std::function<void(Case&)>> simpler_cases(const Case& c, const Contract& contract);
void remove_feature(Case& c, Feature feature, const Contract& contract);
std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract);
std::vector<attnfuzz::Case> revealing_values(const Case& c, int call);
void reseed(Case& c, int step);
std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run);

Contract probed(const Contract& stated, const Subject& subject, const WorkerSettings& settings,
                ProbingNotes& notes);

}  // namespace attnfuzz::delta
