// What properties/operations.cpp needs from the merge. properties/operations.hpp describes each function.
#pragma once

#include "properties/property.hpp"

namespace attnfuzz::merge {

/// The case is valid, and inside the contract.
Case draw_merge(Choices& choices, const Contract& contract, Size largest);

inline std::vector<Property> properties_of(Operation /*operation*/) {
  return {PropertyOf<Operation>{
      "merges-parts", "two partial results merge to within the bound, empty ones too", 1, {}, draw_merge}};
}
/// One for each feature and type of the contract, each kind of log-sum-exp, and each count past a limit of
/// grids.
std::vector<DirectedCase> directed_cases(const Contract& contract);
void remove_feature(Case& c, Feature feature, const Contract& contract);
std::vector<Case> simpler_cases(const Case& c, const Contract& contract);
std::vector<FurtherCase> further_cases(const Case& c, int call, const Contract& contract,
                                       const CanRun& can_run);

}  // namespace attnfuzz::merge
