// The planner's functions that a split case does not reach, on arguments valid and invalid. Each is held to a
// plain restatement of its header: it must refuse exactly the invalid arguments, and be right on the rest.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "properties/choices.hpp"

namespace attnfuzz::fuzz {

struct PlannerCall {
  std::string text;
  std::function<std::string()> complaint;  ///< Makes the call. Empty if all is well.
};

struct PlannerFunction {
  const char* name;
  PlannerCall (*draw)(Choices& choices);
};

std::span<const PlannerFunction> planner_functions();

}  // namespace attnfuzz::fuzz
