// What a verdict covers and what it does not, in words and as JSON.
#pragma once

#include <string>
#include <vector>

#include "problem/result/result.hpp"
#include "report/explanation.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::report {

struct ScopeBlock {
  std::string title;
  std::vector<Line> lines;
};

/// Returns a block for each subject that ran cases. The recordings of one `judge` command share a block.
std::vector<ScopeBlock> scope_blocks(const Result& result);

Json scope_json(const SubjectResult& result);

/// Adds what the verdict on one recording assumed and never checked, unless `all` already says it.
void add_caveats(Exclusions& all, const Exclusions& one);

}  // namespace attnfuzz::report
