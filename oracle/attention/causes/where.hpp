// Describes which requests, rows, heads and columns of a call are wrong, as text and as error maps.
#pragma once

#include <map>

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Formats the indices that map to true, as in "heads 1, 3 and 8 to 15". Absent indices do not break a range.
std::string runs_text(const std::string& noun, const std::map<std::int64_t, bool>& numbers);

/// Formats a row's id, as in "request 2, row 5, head 0".
std::string row_text(const Problem& problem, const RowId& id);

/// `with_edges` adds the tile or page boundary at which errors begin. Leave it off if the cause is known.
std::vector<std::string> where_errors_lie(const JudgedCall& call, bool with_edges);
ErrorMap map_by_head(const JudgedCall& call);
ErrorMap map_by_column(const JudgedCall& call);

}  // namespace attnfuzz::oracle
