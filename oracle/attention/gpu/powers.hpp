#pragma once

#include "oracle/attention/cpu/exponential.hpp"
#include "oracle/attention/gpu/threads.hpp"

namespace attnfuzz::oracle::gpu {

/// Computes e^x from a table in shared memory, with half the fp64 operations of exponential(), which compete
/// with the products. Its error is a few times 2^-53 · (1 + |x|), and the bound also grows with |x|.
class Powers {
 public:
  /// All threads of a block must call this, and then pass a barrier before they call exp().
  ORACLE_DEVICE void fill(int thread) {
    for (int n = thread; n < kSteps; n += kThreads) table_[n] = 2 * exponential((n - kSteps) * kStep);
  }

  ORACLE_DEVICE double exp(double x) const {
    constexpr double kRounder = 0x1.8p52;
    const double rounded = std::fma(x, 1 / kStep, kRounder);
    const double r = std::fma(rounded - kRounder, -kStep, x);
    const auto steps = std::bit_cast<std::uint64_t>(rounded);
    const auto power =
        std::bit_cast<double>(std::bit_cast<std::uint64_t>(table_[steps % kSteps]) + (steps / kSteps << 52U));
    const double series = 1 + r * (1 + r * (1.0 / 2 + r * (1.0 / 6 + r * (1.0 / 24))));
    return x < kLowestExponent ? 0 : power * series;
  }

 private:
  static constexpr int kSteps = 256;
  static constexpr double kStep = std::numbers::ln2 / kSteps;

  double table_[kSteps];  ///< 2^(n / kSteps)
};

}  // namespace attnfuzz::oracle::gpu
