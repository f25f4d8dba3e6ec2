// The rules for any correct batch planner, and separately vLLM's own choices. See docs/reference/planner.md.
#pragma once

#include <optional>
#include <string>

#include "problem/planner/case.hpp"

namespace attnfuzz::planner {

/// Returns the first rule that the plan breaks, as "rule: where and how", or nothing. The case must be valid;
/// the plan may hold anything.
std::optional<std::string> judge_split(const Case& c, const SplitPlan& plan);

/// Returns vLLM's exact plan, with every optional part. It breaks a rule in one corner case: in uniform mode
/// it treats equal lengths as decodes, even if `short_extends_as_decodes` is off and one is in its prompt.
SplitPlan vllm_plan(const Case& c);

/// Compares the parts that the plan has, and ignores pieces with no token.
bool matches_vllm(const Case& c, const SplitPlan& plan);

}  // namespace attnfuzz::planner
