#pragma once

#include "support/enums.hpp"

namespace attnfuzz {

/// What a call is to the search for a cause: the failing one, a larger one like it, or one with probe values.
enum class Purpose { failing, alike, probe };
constexpr auto names(Purpose) { return std::array{"failing", "alike", "probe"}; }

namespace oracle {

/// Which oracle answers. `cpu` and `gpu` are fp64 on that processor. So is `fp64` on the CPU, unless a caller
/// that has a GPU at hand finds that it pays. `exact` is multiprecision.
enum class Precision { fp64, exact, gpu, cpu };
constexpr auto names(Precision) { return std::array{"fp64", "exact", "gpu", "cpu"}; }

struct Method {
  Precision precision = Precision::fp64;
  int threads = 1;
};

}  // namespace oracle
}  // namespace attnfuzz
