// The function that a call of the delta rule computes. docs/reference/delta-rule.md defines it.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz::delta {

struct Heads {
  int qk = 1;
  int v = 1;  ///< A multiple of `qk`. Each value head has a state, a gate and a beta of its own.
  int k_size = 64;
  int v_size = 64;

  int group() const { return v / qk; }
  bool operator==(const Heads&) const = default;
};

/// How the tensor g gives the logarithm of the decay.
enum class Gate {
  log,       ///< It is that logarithm.
  softplus,  ///< -exp(A_log) * softplus(g + dt_bias)
  bounded,   ///< lower_bound * sigmoid(exp(A_log) * (g + dt_bias))
};
constexpr auto names(Gate) { return std::array{"log", "softplus", "bounded"}; }

inline constexpr float kUsualLowerBound = -5;
/// Normalising divides by the square root of the sum of the squares plus this.
inline constexpr double kNormEpsilon = 1e-6;

struct Rule {
  bool channel_gate = false;  ///< Each row of the state has its own gate, as in KDA.
  Gate gate = Gate::log;
  float lower_bound = kUsualLowerBound;
  bool l2norm = false;
  bool beta_sigmoid = false;
  bool negative_eigenvalues = false;  ///< Beta goes up to 2, so its sigmoid is doubled.
  std::optional<float> scale;

  int gate_size(const Heads& heads) const { return channel_gate ? heads.k_size : 1; }
  float scale_for(const Heads& heads) const {
    return scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(heads.k_size))));
  }
  bool operator==(const Rule&) const = default;
};

enum class Algorithm { recurrent, chunked };
constexpr auto names(Algorithm) { return std::array{"recurrent", "chunked"}; }

inline constexpr int kLargestChunk = 256;

/// How a kernel may round. docs/internals/delta-bound.md lists what each algorithm is allowed.
struct Rounding {
  Algorithm algorithm = Algorithm::chunked;
  /// A chunked kernel must be right for one of these, which are tried in order.
  std::vector<int> chunk_sizes{64, 32, 16};
  bool narrow_norm = false;  ///< Every step of normalising Q and K may be rounded to their own type.

  bool operator==(const Rounding&) const = default;
};

}  // namespace attnfuzz::delta
