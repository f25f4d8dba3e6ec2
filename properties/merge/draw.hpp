// What properties/operations.cpp needs from the merge. properties/operations.hpp describes each function.
#pragma once

#include "properties/property.hpp"

namespace attnfuzz::merge {

/// The case is valid, and inside the contract.
Case draw_merge(Choices& choices, const Contract& contract, Size largest);

inline std::vector<Property> properties_of(Operation /*operation*/) {
  return {
      PropertyOf<Operation>{"merges-parts",
                            "the merge of two partial results is within the bound, even if they are empty",
                            1,
                            {},
                            draw_merge}};
}
/// Has a case for each feature, type and range of log-sum-exps, and for counts above CUDA's launch limits.
std::vector<DirectedCase> directed_cases(const Contract& contract);
void remove_feature(Case& c, Feature feature, const Contract& contract);
std::vector<Case> simpler_cases(const Case& c, const Contract& contract);
std::vector<FurtherCase> further_cases(const Case& c, int call, const Contract& contract,
                                       const CanRun& can_run);

}  // namespace attnfuzz::merge
