// Judges the merge of two partial results, and explains a wrong one. See docs/reference/merge.md.
#pragma once

#include <cstdint>
#include <span>

#include "oracle/method.hpp"
#include "problem/conventions.hpp"
#include "problem/result/cause.hpp"
#include "problem/result/verdict.hpp"
#include "problem/tensor/view.hpp"

namespace attnfuzz::oracle {

/// The result of attention over some keys. It is either a part, or a subject's merge of two parts.
struct Attended {
  TensorView out;  ///< [tokens, heads, size]
  TensorView lse;  ///< [tokens, heads, 1]. Either infinity marks an empty part. A merged result may omit it.
};

/// The inputs of a merge, and a subject's answer.
struct Merged {
  std::int64_t tokens = 0;
  int heads = 0;
  int size = 0;
  Conventions conventions;  ///< `empty_lse` applies only to the result.
  Attended a;
  Attended b;
  Attended result;  ///< The type of its output enters the bound.

  // Only the search for a cause uses these.
  LseLayout lse_layout = LseLayout::ht;
  bool has_unwritten = false;  ///< Some NaN in the result is an element that the subject never wrote.
};

/// Judges every row. A mismatch, whose `row` is a token, is reported only after the multiprecision oracle has
/// confirmed it.
Verdict judge_merge(const Merged& merged, Precision precision = Precision::fp64);

/// The first entry is the failing merge. A cause must also fit the others, which the same subject computed.
Explanation explain_merge(std::span<const Merged> evidence);

}  // namespace attnfuzz::oracle
