// The kernels that copy Q, K and V to fp32, in the order in which the products read them. A block takes 32
// vectors.
#pragma once

#include "oracle/gpu/tile.hpp"

namespace attnfuzz::oracle::gpu {

template <class On>
class Widen {
 public:
  static ORACLE_DEVICE void keys(const Round& round) {
    const Tables& tables = round.tables;
    const std::int64_t index = On::block() * kLanes + vector();
    const KeySet& set =
        round
            .key_sets[owner(round.key_sets, round.key_set_count, &KeySet::first_panel, index / kTileColumns)];
    const RequestEntry& request = tables.requests[set.request];
    const std::int64_t key = index + (set.panels.begin - set.first_panel) * kTileColumns;
    const bool exists = key < request.kv_len;

    float* k = round.scratch.k + On::block() * tables.depth() * kLanes + vector();
    float* v = round.scratch.v + index * tables.width();
    const Widened of_k =
        widen(request.k, key, set.kv_head, exists ? tables.heads.qk_size : 0, tables.depth(), k, kLanes);
    const Widened of_v =
        widen(request.v, key, set.kv_head, exists ? tables.heads.v_size : 0, tables.width(), v, 1);
    for (int c = part(); of_v.magnitudes.largest == kInfinity && c < tables.width(); c += kParts) v[c] = 0;
    if (part() != 0) return;
    round.scratch.k_facts[index] = of_k;
    round.scratch.v_facts[index] = of_v;
  }

  /// Slots past a block's last row repeat it, and nobody takes their results.
  static ORACLE_DEVICE void queries(const Round& round) {
    const Tables& tables = round.tables;
    const RowBlock& block = round.blocks[On::block()];
    const std::int64_t row = block.first_row + std::min(vector(), block.rows - 1);
    const RowId id = row_id(tables.heads, tables.tokens, round.key_sets[block.key_set].kv_head, row);
    const RequestEntry& request = tables.requests[id.request];
    const Widened q = widen(request.q, id.row, id.head, tables.heads.qk_size, tables.depth(),
                            round.scratch.q + On::block() * tables.depth() * kTileRows + vector(), kTileRows);
    if (part() != 0) return;

    const Token& token = tables.tokens[row / tables.heads.group()];
    RowRule rule = token.rule;
    if (request.first_slope >= 0) rule.slope = tables.slopes[request.first_slope + id.head];
    if (tables.sinks != nullptr) rule.sink = tables.sinks[id.head];
    rule.lse_shift = rule.slope * token.lse_slopes;
    round.scratch.queries[On::block() * kTileRows + vector()] = {
        id, rule, {request.setting, {q.magnitudes, rule.scale, rule.temperature, rule.slope}}, q.fits_tf32};
  }

 private:
  /// So many threads share a vector.
  static constexpr int kParts = kThreads / kLanes;
  static ORACLE_DEVICE int vector() { return On::thread() / kParts; }
  static ORACLE_DEVICE int part() { return On::thread() % kParts; }

  /// Copies `size` columns, and pads them with zeros.
  static ORACLE_DEVICE Widened widen(const TensorView tensor, std::int64_t token, int head, int size,
                                     int padded, float* target, std::int64_t stride) {
    Widened own;
    Magnitudes& sums = own.magnitudes;
    ORACLE_UNROLL_4
    for (int c = part(); c < padded; c += kParts) {
      const float element = c < size ? tensor.at(token, head, c) : 0;
      target[c * stride] = element;
      const float magnitude = element == element ? std::abs(element) : std::numeric_limits<float>::infinity();
      sums.largest = std::max(sums.largest, magnitude);
      sums.nonzero += magnitude > 0 ? 1 : 0;
      sums.subnormal +=
          magnitude > 0 && magnitude < static_cast<float>(smallest_normal(tensor.dtype)) ? 1 : 0;
      own.fits_tf32 = own.fits_tf32 && fits_tf32(magnitude);
    }
    return Threads<On>::across(kParts, own, [](const Widened& x, const Widened& y) {
      const Magnitudes &a = x.magnitudes, &b = y.magnitudes;
      return Widened{{std::max(a.largest, b.largest), a.nonzero + b.nonzero, a.subnormal + b.subnormal},
                     x.fits_tf32 && y.fits_tf32};
    });
  }
};

}  // namespace attnfuzz::oracle::gpu
