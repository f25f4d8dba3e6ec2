// The right merge of two partial results, its bound, and the causes of a wrong one. See
// docs/reference/merge.md.
#pragma once

#include <cstdint>
#include <span>

#include "oracle/method.hpp"
#include "problem/conventions.hpp"
#include "problem/result/cause.hpp"
#include "problem/result/verdict.hpp"
#include "problem/tensor/view.hpp"

namespace attnfuzz::oracle {

/// Attention over some keys: a part, or what a subject makes of two.
struct Attended {
  TensorView out;  ///< [tokens, heads, size]
  TensorView lse;  ///< [tokens, heads, 1]. Either infinity marks an empty part. A result need not have it.
};

/// A merge, and a subject's answer.
struct Merged {
  std::int64_t tokens = 0;
  int heads = 0;
  int size = 0;
  Conventions conventions;  ///< `empty_lse` is the result's.
  Attended a;
  Attended b;
  Attended result;  ///< The type of its output enters the bound.

  // Only causes depend on these.
  LseLayout lse_layout = LseLayout::ht;
  bool has_unwritten = false;  ///< Some NaN in the result is there because the subject left it.
};

/// Judges every row. A mismatch, whose `row` is a token, is reported only after the multiprecision oracle has
/// confirmed it.
Verdict judge_merge(const Merged& merged, Precision precision = Precision::fp64);

/// The first is the failing merge. A cause must fit the others too, which are by the same subject.
Explanation explain_merge(std::span<const Merged> evidence);

}  // namespace attnfuzz::oracle
