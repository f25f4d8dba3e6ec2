// A split case as a JSON object.
#pragma once

#include "problem/planner/case.hpp"
#include "support/field.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz {

/// Throws an Error that names the field if the object is not a valid split case.
SplitCase read_split(const Field& field);

Json split_json(const SplitCase& c);

}  // namespace attnfuzz
