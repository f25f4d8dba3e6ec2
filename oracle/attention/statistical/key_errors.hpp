// How far rounding typically moves the weight of each key of a row: "Weights" in docs/statistical-test.md.
#pragma once

#include <vector>

#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/statistical/allowance.hpp"

namespace attnfuzz::oracle {

/// One row in one head, as the call states it or under some hypothesis of a mistake.
struct RowUnderTest {
  const Semantics& semantics;
  const RequestInputs& request;
  RowId id;
  RowRule rule;
  KeyRange hidden;  ///< The row does not see these keys, although its rule does.
};

/// An error that keys share if they lie close together in some order.
struct SharedError {
  double place = 0;  ///< The key's place in that order.
  double reach = 0;  ///< Keys that are further apart err independently.
  double size = 0;   ///< The most that it moves the key's weight.
};

struct KeyErrors {
  static constexpr std::int64_t kSink = -1;

  std::int64_t key = kSink;
  double weight = 0;
  double gain = 0;  ///< The derivative of the key's score by its dot product.
  SharedError of_dot;
  SharedError of_weight;
  SharedError smooth;  ///< It varies slowly with the score, as the error of an approximate function does.
  SharedError of_split;
};

struct RowModel {
  std::vector<KeyErrors> keys;  ///< The visible ones in order, and then the sink if there is one.
  double sink_weight = 0;
  double score_errors = 0;  ///< The most that errors of scores can move the denominator, which is 1.
  double common = 0;        ///< The share by which all weights can be off together.
  double underflow = 0;     ///< What underflow can cost an element of the output.
};

/// The roundings of Q are the same for all keys. If correlation is ignored they count as independent errors
/// of the dot products. Otherwise they are left to the caller.
RowModel model_of(const RowUnderTest& row, Correlation correlation);

}  // namespace attnfuzz::oracle
