// Models the typical rounding error in each key's weight. See "Weights" in
// docs/internals/statistical-test.md.
#pragma once

#include <vector>

#include "oracle/attention/bound/magnitudes.hpp"
#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/statistical/allowance.hpp"

namespace attnfuzz::oracle {

/// One row in one head, as the call states it or under some hypothesis of a mistake.
struct RowUnderTest {
  const Semantics& semantics;
  const RequestInputs& request;
  RowId id;
  RowRule rule;
  KeyRange hidden;  ///< These keys are treated as hidden, even if `rule` includes them.
};

/// For each key in a rule's range, statistics of the elementwise products of q and k.
struct Products {
  std::vector<double> dots;
  std::vector<double> abs_dots;
  std::vector<double> lengths;     ///< The root of the sum of their squares.
  std::vector<double> imbalances;  ///< The absolute difference between the counts of each sign.
  std::vector<Magnitudes> k;
  Magnitudes q;
};

Products products_of(const RowUnderTest& row);

/// An error that keys have in common when they are close in some quantity, such as their score or position.
struct SharedError {
  double place = 0;  ///< The key's value of that quantity.
  double reach = 0;  ///< Keys that are further apart than this have independent errors.
  double size = 0;   ///< The most that the error changes the key's weight.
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
  std::vector<KeyErrors> keys;  ///< The visible keys in order, and then the sink if there is one.
  double sink_weight = 0;
  double score_errors = 0;  ///< The most that score errors can change the normalised denominator.
  double common = 0;        ///< The relative error that all weights can have in common.
  double underflow = 0;     ///< The error that underflow can cause in an output element.
};

/// Rounding Q affects all keys together. With Correlation::ignored it is modelled as an independent error in
/// each dot product. With Correlation::measured it is left out, and the caller must add it.
RowModel model_of(const RowUnderTest& row, Correlation correlation);

}  // namespace attnfuzz::oracle
