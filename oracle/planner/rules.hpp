// What any right batch planner must do, and apart from that, what vLLM's does. See docs/reference/planner.md.
#pragma once

#include <optional>
#include <string>

#include "problem/planner/case.hpp"

namespace attnfuzz::planner {

/// The first rule that the plan breaks, as "rule: where and how", or nothing. The case must be valid; the
/// plan may hold anything.
std::optional<std::string> judge_split(const Case& c, const SplitPlan& plan);

/// vLLM's exact choice, with every optional part. It breaks a rule in one corner: in uniform mode it takes
/// equal lengths for decodes even where `short_extends_as_decodes` is off and one is still in its prompt.
SplitPlan vllm_plan(const Case& c);

/// Compares the parts that the plan has, and ignores pieces with no token.
bool matches_vllm(const Case& c, const SplitPlan& plan);

}  // namespace attnfuzz::planner
