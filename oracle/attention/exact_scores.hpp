// The scores of one row in multiprecision, as docs/reference/semantics.md defines them.
#pragma once

#include <boost/multiprecision/cpp_bin_float.hpp>

#include "oracle/answer.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle::multiprecision {

using Real = boost::multiprecision::cpp_bin_float_50;

struct Key {
  std::int64_t index = 0;
  Real score;
  double score_error = 0;
  Real per_dot;  ///< The derivative of the score with respect to the dot product q·k.
};

inline double rounded(const Real& x) { return x.convert_to<double>(); }
/// Converts without rounding, as Real(x) does, but faster.
Real exactly(double x);
/// Returns e^x. Where that is zero in fp64, it skips the slow argument reduction.
Real decay(const Real& x);

std::vector<float> vector_at(const TensorView& tensor, std::int64_t token, int head, int size);
std::int64_t position_of(const Options& options, const RequestInputs& request, std::int64_t row);
std::vector<Key> visible_keys(const Semantics& semantics, const RequestInputs& request, const RowId& id,
                              double slope);

}  // namespace attnfuzz::oracle::multiprecision
