// The JSON objects that the files of several kinds of subject share.
#pragma once

#include "problem/contract.hpp"
#include "support/field.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz {

Layout read_layout(const Field& field);
Json layout_json(const Layout& layout);

/// Keeps what `sizes` has for a key that the field leaves out.
void read_sizes(const Field& field, int limit, Sizes& sizes);
Json sizes_json(const Sizes& sizes);

}  // namespace attnfuzz
