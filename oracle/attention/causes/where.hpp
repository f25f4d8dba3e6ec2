// Where a call's errors lie, in words and in maps.
#pragma once

#include <map>

#include "oracle/attention/causes/judged_call.hpp"

namespace attnfuzz::oracle {

/// Those that are true, such as "heads 1, 3 and 8 to 15". A run goes on over numbers that are not listed.
std::string runs_text(const std::string& noun, const std::map<std::int64_t, bool>& numbers);

/// Such as "request 2, row 5, head 0".
std::string row_text(const Problem& problem, const RowId& id);

/// `with_edges` adds the tile or page edge at which they begin, which would only distract from a known cause.
std::vector<std::string> where_errors_lie(const JudgedCall& scene, bool with_edges);
ErrorMap map_by_head(const JudgedCall& scene);
ErrorMap map_by_column(const JudgedCall& scene);

}  // namespace attnfuzz::oracle
