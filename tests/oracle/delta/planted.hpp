// Faults and variants that the tests plant in a model of a delta kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/oracle/delta/modelled_call.hpp"

namespace attnfuzz::oracle::linear {

using faulty::DeltaHead;
using faulty::DeltaToken;

/// Gives each token the member of the token before it, and the first token zero.
template <class Value>
HeadEdit late(Value DeltaToken::* member, const Value& zero) {
  return [member, zero](DeltaHead& head) {
    Value carried = zero;
    for (DeltaToken& token : head.tokens) std::swap(token.*member, carried);
  };
}

inline HeadEdit in_each_token(const std::function<void(DeltaToken&)>& edit) {
  return [edit](DeltaHead& head) { std::ranges::for_each(head.tokens, edit); };
}

inline HeadEdit write_lost(int token) {
  return [token](DeltaHead& head) { head.tokens.at(token).beta = 0; };
}

/// Divides a row by a function of its sum of squares.
inline Norm dividing_by(float (*divisor)(float)) {
  return [divisor](faulty::FloatRow& row) {
    const float by = divisor(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F));
    for (float& value : row) value /= by;
  };
}

/// Rounds every step, as PyTorch does on a tensor of that type.
inline Norm norm_in(Dtype dtype) {
  return [dtype](faulty::FloatRow& row) {
    float squares = 0;
    for (const float value : row) squares += round_to(dtype, value * value);
    const float factor = round_to(dtype, 1 / std::sqrt(round_to(dtype, round_to(dtype, squares) + 1e-6F)));
    for (float& value : row) value = round_to(dtype, value * factor);
  };
}

inline delta::Call call_with_short_rows(Dtype dtype) {
  return call_with({.dtype = dtype, .heads = {1, 1, 16, 16}, .rule = {.l2norm = true}},
                   {.keys = delta::Keys::one_hot, .short_rows = true}, {40});
}

}  // namespace attnfuzz::oracle::linear
