// What properties/operations.cpp needs from the planner. properties/operations.hpp describes each function.
#pragma once

#include "properties/property.hpp"

namespace attnfuzz::planner {

/// The case is valid and mostly small, and it favours the edge cases of the rules.
Case draw_split(Choices& choices);

std::vector<Property> properties_of(Operation);
void remove_feature(Case& c, Feature feature, const Contract& contract);
/// These are all valid, and any chain of such steps ends.
std::vector<Case> simpler_cases(const Case& c, const Contract& contract = {});
Traits own_traits(const Case& c);

}  // namespace attnfuzz::planner
