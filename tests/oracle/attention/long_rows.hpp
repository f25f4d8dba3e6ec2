// Long rows on which the roundings of different keys are not independent, or move the output the same way.
#pragma once

#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {

/// A call of one row, with a model of a right kernel that takes `steps`.
Hostile draw_long_row(Random& random, EnumSet<Step> steps, bool fp8);

}  // namespace attnfuzz::oracle::test
