// Emulates eager PyTorch attention in the input's type, where each operation accumulates in fp32 and rounds
// its result. As in FlashAttention's tests, K is scaled before the product.
#pragma once

#include <span>
#include <vector>

#include "oracle/attention/cpu/row_rule.hpp"

namespace attnfuzz::baselines {

using Floats = std::vector<float>;

class Eager {
 public:
  /// One row's softmax. The vectors have an entry for each of `rule.keys`.
  struct Softmax {
    oracle::RowRule rule;
    Floats weights;
    Floats tanh;  ///< It is empty without a soft cap.
    float sink_weight = 0;
  };

  Eager(const Semantics& semantics, std::span<const oracle::RequestInputs> requests)
      : semantics_(semantics), requests_(requests) {}

  Softmax softmax(const oracle::RowId& id);
  Floats output(const oracle::RowId& id);
  float kept(double x) const { return round_to(semantics_.out_dtype, static_cast<float>(x)); }

  // These give V and the scaled K for the latest row's request and KV head.
  const float* v_of(std::int64_t key) const { return v_.data() + key * semantics_.heads.v_size; }
  const float* column_of_k(int column) const { return k_.data() + column * requests_[loaded_.first].kv_len; }

 private:
  void load(std::int64_t index, const oracle::RowRule& rule);
  Floats scores(const oracle::RowId& id, const oracle::RowRule& rule, Floats& tanh) const;

  const Semantics& semantics_;
  std::span<const oracle::RequestInputs> requests_;
  std::pair<std::int64_t, int> loaded_{-1, -1};
  Floats k_;  ///< [columns, keys]
  Floats v_;
};

}  // namespace attnfuzz::baselines
