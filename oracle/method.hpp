#pragma once

#include "support/enums.hpp"

namespace attnfuzz {

/// Why the search for a cause runs a call: it is the failing call, a larger similar one, or a probe.
enum class Purpose { failing, alike, probe };
constexpr auto names(Purpose) { return std::array{"failing", "alike", "probe"}; }

namespace oracle {

/// Selects the oracle. `cpu` and `gpu` compute in fp64 on that processor. `fp64` uses the CPU, unless the
/// caller has a GPU and the call is large enough to benefit. `exact` is multiprecision.
enum class Precision { fp64, exact, gpu, cpu };
constexpr auto names(Precision) { return std::array{"fp64", "exact", "gpu", "cpu"}; }

struct Method {
  Precision precision = Precision::fp64;
  int threads = 1;
};

}  // namespace oracle
}  // namespace attnfuzz
