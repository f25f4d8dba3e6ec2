#pragma once

#include "oracle/attention/cpu/exponential.hpp"
#include "oracle/attention/gpu/threads.hpp"

namespace attnfuzz::oracle::gpu {

/// A table in shared memory that gives exponential() in half the operations, which share a unit with the
/// products. Its error is a few times 2^-53 · (1 + |x|), and the bound charges a kernel for |x| as well.
class Powers {
 public:
  /// By all threads of a block, before a barrier.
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
