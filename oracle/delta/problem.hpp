// One call of the delta rule as the oracle sees it: the inputs, and what the subject made of them.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "problem/delta/rule.hpp"
#include "problem/tensor/view.hpp"

namespace attnfuzz::oracle::linear {

/// A state that the subject left. Like every state, it is indexed by [head, row of K, column of V].
struct Snapshot {
  int after = 0;           ///< The number of the sequence's tokens that it has seen.
  std::int64_t index = 0;  ///< Its place among the final states, or its slot.
  TensorView state;
};

struct Sequence {
  std::int64_t request = 0;  ///< Its place in the batch.
  std::int64_t first = 0;    ///< Its first token among those of the call.
  int length = 0;
  TensorView initial;  ///< Without data, it is all zeros.
  std::vector<Snapshot> snapshots;

  // Only the search for a cause uses these: its row of the table of slots, and the column that it starts
  // from.
  std::vector<int> slots;
  int column = 0;
};

struct Problem {
  delta::Heads heads;
  delta::Rule rule;
  delta::Rounding rounding;
  // These are indexed by [token, head, column].
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView g;
  TensorView beta;
  TensorView out;
  // These have one token. Only an activated gate uses them, and either may be absent.
  TensorView a_log;
  TensorView dt_bias;
  std::vector<Sequence> sequences;  ///< This leaves out those that are only padding.

  // Only the search for a cause uses these.
  std::int64_t tokens = 0;
  std::map<std::int64_t, TensorView>
      earlier;  ///< The states before the call, by slot or by place in the batch.
  bool is_pooled = false;
  bool v_first = false;
};

}  // namespace attnfuzz::oracle::linear
