// Finds the run of keys whose loss best accounts for the error of one long row.
#pragma once

#include "oracle/attention/statistical/key_errors.hpp"

namespace attnfuzz::oracle {

/// The result is only the best candidate, and the caller must test it.
KeyRange likeliest_lost_keys(const RowUnderTest& row, std::span<const double> got);

}  // namespace attnfuzz::oracle
