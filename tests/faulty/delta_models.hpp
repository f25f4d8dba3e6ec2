// Models of kernels of the delta rule for one head, in fp32. They share no arithmetic with the oracle.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "problem/tensor/dtype.hpp"

namespace attnfuzz::faulty {

using FloatRow = std::vector<float>;
using FloatRows = std::vector<FloatRow>;

/// One token after its activations. `g` has the logarithm of the decay for each row of the state.
struct DeltaToken {
  FloatRow q;
  FloatRow k;
  FloatRow v;
  FloatRow g;
  float beta = 0;
};

struct DeltaHead {
  std::vector<DeltaToken> tokens;
  FloatRows state;  ///< [K, V]
  float scale = 1;
};

/// Returns row * matrix.
inline FloatRow times(const FloatRow& row, const FloatRows& matrix) {
  FloatRow product(matrix.front().size());
  for (std::size_t i = 0; i < row.size(); ++i) {
    const float* from = matrix[i].data();
    for (float& sum : product) sum += row[i] * *from++;
  }
  return product;
}

/// Adds the outer product of `column` and `row`.
inline void add_outer(FloatRows& matrix, const FloatRow& column, const FloatRow& row) {
  for (std::size_t i = 0; i < column.size(); ++i) {
    const float* from = row.data();
    for (float& sum : matrix[i]) sum += column[i] * *from++;
  }
}

inline void decay_rows(FloatRows& state, const FloatRow& g) {
  for (std::size_t i = 0; i < g.size(); ++i) {
    const float decay = std::exp(g[i]);
    for (float& value : state[i]) value *= decay;
  }
}

/// Moves the state past one token, and returns the token's output.
inline FloatRow recurrent_step(const DeltaToken& token, float scale, FloatRows& state) {
  decay_rows(state, token.g);
  FloatRow write = times(token.k, state);
  for (std::size_t c = 0; c < write.size(); ++c) write[c] = token.beta * (token.v[c] - write[c]);
  add_outer(state, token.k, write);
  FloatRow out = times(token.q, state);
  for (float& value : out) value *= scale;
  return out;
}

/// One chunk in the WY form. As on tensor cores, each operand of a product is rounded to `dtype`.
class ChunkModel {
 public:
  ChunkModel(std::vector<DeltaToken> tokens, Dtype dtype) : tokens_(std::move(tokens)), dtype_(dtype) {
    for (std::size_t t = 0; t < tokens_.size(); ++t) {
      DeltaToken& token = tokens_[t];
      token.q = rounded(token.q);
      token.k = rounded(token.k);
      // From here on, a gate is the sum since the chunk's start.
      for (std::size_t i = 0; i < token.g.size() && t > 0; ++i) token.g[i] += tokens_[t - 1].g[i];
    }
  }

  /// Moves the state past the chunk, and appends the chunk's output.
  void run(float scale, FloatRows& state, FloatRows& out) const {
    FloatRows narrow_state;
    for (const FloatRow& row : state) narrow_state.push_back(rounded(row));
    const FloatRows writes = writes_into(narrow_state);
    const FloatRow& whole = tokens_.back().g;
    decay_rows(state, whole);
    for (std::size_t t = 0; t < tokens_.size(); ++t) {
      const DeltaToken& token = tokens_[t];
      FloatRow row = times(decayed(token.q, 1, token.g), narrow_state);
      const FloatRow within = times(rounded(scores(token.q, t, t + 1)), writes);
      for (std::size_t c = 0; c < row.size(); ++c) row[c] = scale * (row[c] + within[c]);
      out.push_back(row);
      FloatRow to_end = whole;
      for (std::size_t i = 0; i < to_end.size(); ++i) to_end[i] -= token.g[i];
      add_outer(state, decayed(token.k, 1, to_end), writes[t]);
    }
  }

 private:
  FloatRow rounded(FloatRow row) const {
    for (float& value : row) value = round_to(dtype_, value);
    return row;
  }

  FloatRow decayed(FloatRow row, float factor, const FloatRow& g) const {
    for (std::size_t i = 0; i < row.size(); ++i) row[i] *= factor * std::exp(g[i]);
    return rounded(row);
  }

  /// The products of a row of token `t` with the first `count` keys, each decayed up to that token.
  FloatRow scores(const FloatRow& row, std::size_t t, std::size_t count) const {
    FloatRow all(count);
    for (std::size_t j = 0; j < count; ++j) {
      for (std::size_t i = 0; i < row.size(); ++i)
        all[j] += row[i] * tokens_[j].k[i] * std::exp(tokens_[t].g[i] - tokens_[j].g[i]);
    }
    return all;
  }

  /// Returns U - W * S, where U and W are the inverse of I + A times the values and the keys.
  FloatRows writes_into(const FloatRows& narrow_state) const {
    FloatRows inverse(tokens_.size(), FloatRow(tokens_.size()));
    FloatRows keys;
    FloatRows values;
    FloatRows writes;
    for (std::size_t t = 0; t < tokens_.size(); ++t) {
      const DeltaToken& token = tokens_[t];
      FloatRow row = times(scores(token.k, t, t), inverse);
      for (float& value : row) value *= -token.beta;
      row[t] = 1;
      inverse[t] = row;
      row.resize(t + 1);
      keys.push_back(decayed(token.k, token.beta, token.g));
      values.push_back(decayed(token.v, token.beta, FloatRow(token.v.size())));
      FloatRow write = rounded(times(rounded(row), values));
      const FloatRow old = times(rounded(times(rounded(row), keys)), narrow_state);
      for (std::size_t c = 0; c < write.size(); ++c) write[c] -= old[c];
      writes.push_back(rounded(write));
    }
    return writes;
  }

  std::vector<DeltaToken> tokens_;
  Dtype dtype_;
};

/// Returns the output, and leaves the final state in the head. A chunk size of 0 selects the recurrent model.
/// After each token or chunk, the state is rounded to `carry`.
inline FloatRows run_model(DeltaHead& head, int chunk_size, Dtype dtype, Dtype carry) {
  FloatRows out;
  for (auto first = head.tokens.begin(); first != head.tokens.end();) {
    if (chunk_size == 0) {
      out.push_back(recurrent_step(*first++, head.scale, head.state));
    } else {
      const auto end = first + std::min<std::ptrdiff_t>(chunk_size, head.tokens.end() - first);
      ChunkModel({first, end}, dtype).run(head.scale, head.state, out);
      first = end;
    }
    for (FloatRow& row : head.state) {
      for (float& value : row) value = round_to(carry, value);
    }
  }
  return out;
}

}  // namespace attnfuzz::faulty
