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

/// A block for each subject that had cases. All the recordings of `judge` share one.
std::vector<ScopeBlock> scope_blocks(const Result& result);

Json scope_json(const SubjectResult& result);

}  // namespace attnfuzz::report
