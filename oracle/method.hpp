#pragma once

#include "support/enums.hpp"

namespace attnfuzz {

/// Why the search for a cause runs a call.
enum class Purpose {
  failing,
  alike,     ///< It is a larger call with the same features.
  probe,     ///< It is the failing call with a V that shows each key's weight.
  census,    ///< It is a probe with equal weights, which shows how often each key is read.
  contrast,  ///< It is the failing call with smaller values or fewer keys, which may turn a NaN into a
             ///< number.
};
constexpr auto names(Purpose) { return std::array{"failing", "alike", "probe", "census", "contrast"}; }

namespace oracle {

/// Selects the oracle. `cpu` and `gpu` compute in fp64 on that processor. `fp64` uses the CPU, unless the
/// caller has a GPU and the call is large enough to benefit. `exact` is multiprecision.
enum class Precision { fp64, exact, gpu, cpu };
constexpr auto names(Precision) { return std::array{"fp64", "exact", "gpu", "cpu"}; }

struct Method {
  Precision precision = Precision::fp64;
  int threads = 1;
  /// A run has hundreds of planned and serving calls, so the statistical test gets a fraction of a second for
  /// each, and fp64 on the CPU confirms a clear mismatch in a long row.
  bool is_hurried = false;
  /// Whether multiprecision confirms a mismatch, which takes seconds for a long row. A search among the
  /// variants of a known failure does without it.
  bool confirms = true;
  /// A search among the variants of a crash or an exception needs no verdict on the results.
  bool judges = true;
};

}  // namespace oracle
}  // namespace attnfuzz
