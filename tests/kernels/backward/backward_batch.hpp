// A backward call in a back end's memory, with NaN wherever a kernel must not read, and its reference.
#pragma once

#include <cmath>
#include <span>

#include "../batch.hpp"

namespace attnfuzz::kernels::testing {

/// What a backward call adds to a Scenario.
struct Upstream {
  bool dlse = false;
  bool broadcast_dout = false;  ///< All tokens and heads of dO are the first, by strides of 0.
  int first_token = 0;          ///< Tokens before the first request, in every tensor.
};

/// [token, head, column] in fp64. It starts as NaN.
struct Grid {
  Grid() = default;
  Grid(int tokens, int head_count, int column_count)
      : heads(head_count),
        columns(column_count),
        values(static_cast<std::size_t>(tokens) * heads * columns, NAN) {}

  std::span<double> operator()(int token, int head) {
    return std::span(values).subspan((static_cast<std::size_t>(token) * heads + head) * columns, columns);
  }

  int heads = 0;
  int columns = 0;
  std::vector<double> values;
};

/// The definition of attention and its gradients in fp64, with the inputs that they are computed from.
class Reference {
 public:
  struct Gradient {
    Grid exact;
    Grid tolerance;
  };

  Reference(Scenario described, Upstream upstream);

  /// Computes `out` and `lse`, and returns the function whose gradients are wanted: dO . O + dLSE . LSE.
  double forward();
  /// Computes the gradients from `out` and `lse` as they are, so the caller may round those first.
  void backward();

  const Scenario scenario;
  std::vector<std::int32_t> q_starts, k_starts;
  std::vector<float> slopes;
  Grid q, k, v, sinks, dout, dlse, out, lse;
  Gradient dq, dk, dv, dsinks;

 private:
  struct Score {
    int key;  ///< In packed K.
    double value;
    double derivative;  ///< With respect to q . k.
    double magnitude;   ///< Of the terms that it is the sum of.
  };

  template <class Function>
  void each_row(Function function);
  bool sees(int request, int token, int key) const;
  int position(int request, int token) const;
  std::vector<Score> scores(int request, int token, int head);
  void add_gradients(int request, int token, int head);
};

class BackwardBatch {
 public:
  BackwardBatch(const BackEnd& back_end, const Scenario& scenario, Upstream upstream = {});

  BackwardArguments arguments;

  /// Compares the gradients with the reference, and checks that the gaps in them are untouched.
  ::testing::AssertionResult is_right() const;

  /// All the bytes of all the gradients.
  std::vector<std::byte> bits() const;

 private:
  struct Placed {
    TensorView strides;
    Buffer<std::byte> memory;

    template <class Void>
    operator Tensor<Void>() const {
      return {memory.data(), strides.token_stride, strides.head_stride, strides.column_stride};
    }
  };

  Placed place(const Grid& grid, attnfuzz::Dtype dtype, int gaps, bool poison_only = false) const;
  void describe_call();

  const BackEnd& back_end_;
  Reference reference_;
  Placed q_, k_, v_, out_, lse_, dout_, dlse_, dq_, dk_, dv_, dsinks_;
  Buffer<std::int32_t> q_starts_, k_starts_;
  Buffer<float> slopes_, sinks_;
  Buffer<std::byte> workspace_;
};

}  // namespace attnfuzz::kernels::testing
