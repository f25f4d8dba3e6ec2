// The exact gradients of attention, and their bounds. docs/internals/backward-bound.md derives them.
#pragma once

#include <optional>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle::backward {

/// The gradients that flow into one request's outputs.
struct Upstream {
  TensorView dout;  ///< [q_len, heads.q, heads.v_size]
  TensorView dlse;  ///< [q_len, heads.q, 1]. `data` is null if the log-sum-exp has no gradient.
};

/// The axes over which a mask broadcasts, and over which its gradient is therefore summed.
struct MaskSums {
  bool requests = false;
  bool rows = false;
  bool heads = false;
  bool keys = false;
};

/// What a faulty backward pass does differently. Only the search for a cause sets these.
struct Mistake {
  std::optional<Options> mask;  ///< The weights are recomputed for the keys that these options leave visible.
  bool ignores_cap = false;     ///< The derivative of the soft cap is left out.
};

struct Problem {
  Semantics semantics;
  std::span<const RequestInputs> requests;
  std::span<const Upstream> upstream;
  std::optional<MaskSums> dmask;  ///< Set if the mask's gradient is wanted.
  Mistake mistake;
};

/// The elements of one tensor, as [token, head, column], with all requests' tokens one after another.
struct Bounded {
  std::int64_t tokens = 0;
  int heads = 0;
  std::int64_t columns = 0;
  std::vector<double> values;
  std::vector<double> bounds;  ///< It is empty for the output and the log-sum-exp.

  std::int64_t index(std::int64_t token, int head, std::int64_t column) const {
    return (token * heads + head) * columns + column;
  }
  Element at(std::int64_t n) const;
};

/// dsinks is [1, heads.q, 1]. dmask is [requests × rows, heads.q, keys], with one entry along each summed
/// axis. Each of those two is empty unless the problem has it.
class Gradients {
 public:
  Bounded& operator[](Output output) { return tensors_.at(static_cast<std::size_t>(output)); }
  const Bounded& operator[](Output output) const { return tensors_.at(static_cast<std::size_t>(output)); }

 private:
  std::array<Bounded, names(Output{}).size()> tensors_;
};

inline constexpr std::array kGradientOutputs{Output::dq, Output::dk, Output::dv, Output::dsinks,
                                             Output::dmask};

/// Computes in fp64, in memory that is linear in the lengths. With `may_use_gpu`, the default precision takes
/// the large heads to the GPU. Precision::exact then replaces the values wherever it can afford to.
Gradients gradients_of(const Problem& problem, const Method& method = {}, bool may_use_gpu = false);

}  // namespace attnfuzz::oracle::backward
