// A merge case, and the contract of a subject that merges, as JSON objects.
#pragma once

#include "problem/contract.hpp"
#include "support/field.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz {

/// Leaves validation to the caller.
MergeCase read_merge(const Field& field);
Json merge_json(const MergeCase& c);

/// Nothing is left to probing: what the object leaves out has a default.
Contract read_merge_contract(const Field& root);
Json merge_contract_json(const Contract& contract);

}  // namespace attnfuzz
