// Calls the planner's functions that a planner::Case does not reach, with valid and invalid arguments. Each
// must refuse exactly the arguments that its header calls invalid, and be right on the rest.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "properties/choices.hpp"

namespace attnfuzz::fuzz {

struct PlannerCall {
  std::string text;
  std::function<std::string()> complaint;  ///< Makes the call, and returns what is wrong, if anything.
};

struct PlannerFunction {
  const char* name;
  PlannerCall (*draw)(Choices& choices);
};

std::span<const PlannerFunction> planner_functions();

}  // namespace attnfuzz::fuzz
