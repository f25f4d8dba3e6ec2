// Reads and writes attention's own cases and contracts, without the wrapper that can hold any operation's.
#pragma once

#include "problem/contract.hpp"

namespace attnfuzz::attention {

inline Case case_from(std::string_view text) { return parse_case(text).as<Case>(); }
inline Contract contract_from(std::string_view text) { return parse_contract(text).as<Contract>(); }

/// The text of a case file that holds these calls.
inline std::string file_of(std::vector<Call> calls) { return case_text(Case{std::move(calls)}); }

}  // namespace attnfuzz::attention
