// The oracle's inputs. It sees each request's keys in their logical order, and never a page table.
#pragma once

#include <cstdint>
#include <span>

#include "oracle/method.hpp"
#include "problem/attention/semantics.hpp"
#include "problem/tensor/view.hpp"

namespace attnfuzz::oracle {

/// The factors by which the stored Q, K and V of one KV head are multiplied.
struct Descale {
  float q = 1;
  float k = 1;
  float v = 1;

  bool operator==(const Descale&) const = default;
};

/// Each has no entry, one for all heads, or one per KV head. All are positive.
struct Descales {
  std::span<const float> q;
  std::span<const float> k;
  std::span<const float> v;

  bool empty() const { return q.empty() && k.empty() && v.empty(); }
  Descale of(int kv_head) const {
    const auto entry = [&](std::span<const float> list) {
      return list.empty() ? 1 : list[list.size() == 1 ? 0 : kv_head];
    };
    return {entry(q), entry(k), entry(v)};
  }
};

struct RequestInputs {
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  TensorView q;                   ///< [q_len, heads.q, heads.qk_size]
  TensorView k;                   ///< [kv_len, heads.kv, heads.qk_size]
  TensorView v;                   ///< [kv_len, heads.kv, heads.v_size]
  std::span<const float> slopes;  ///< ALiBi: one per query head, or none.
  /// [q_len, heads.q, kv_len]. It is added to the score after ALiBi, and minus infinity hides the key. `data`
  /// is null if there is no mask.
  TensorView bias;
  Descales descales;
};

/// Rows [begin, end) of one request, in every head.
struct RowRange {
  std::int64_t request = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

struct Problem {
  Semantics semantics;
  std::span<const RequestInputs> requests;
  /// The rows wanted, in order and without overlap.
  std::span<const RowRange> rows;
};

}  // namespace attnfuzz::oracle
