// The kernels that convert Q, K and V to fp32, in the products' layout. A thread block converts 32 vectors.
#pragma once

#include "oracle/attention/gpu/tile.hpp"

namespace attnfuzz::oracle::gpu {

template <class On>
class Widen {
 public:
  struct Shared {
    Query queries[kTileRows];
  };

  static ORACLE_DEVICE void keys(const Round& round) {
    const Tables& tables = round.tables;
    const std::int64_t index = On::block() * kLanes + vector();
    const KeySet& set = key_set_of(round, index / kTileColumns);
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

  /// Slots past a block's last row repeat it, and their results are never used.
  static ORACLE_DEVICE void queries(const Round& round, Shared& shared) {
    const Tables& tables = round.tables;
    const RowBlock block = round.blocks[On::block()];
    for (std::int64_t n = On::thread(); n < block.stretches(); n += kThreads) {
      round.scratch.stretch_owners[block.first_stretch + n] = static_cast<int>(On::block());
      if (n < block.segments())
        round.scratch.segment_owners[block.first_segment + n] = static_cast<int>(On::block());
    }
    const int slot = row_on_line(vector());
    const std::int64_t row = block.first_row + std::min(slot, block.rows - 1);
    const int kv_head = round.key_sets[block.key_set].kv_head;
    const RowId id = row_id(tables.heads, tables.tokens, kv_head, row);
    const RequestEntry& request = tables.requests[id.request];
    const Widened q = widen(request.q, id.row, id.head, tables.heads.qk_size, tables.depth(),
                            round.scratch.q + On::block() * tables.depth() * kTileRows + vector(), kTileRows);

    const Token& token = tables.tokens[row / tables.heads.group()];
    RowRule rule{.keys = token.keys,
                 .temperature = token.temperature,
                 .alibi_position = token.position,
                 .bias_gain = request.bias.data != nullptr ? 1.0 : 0.0};
    if (request.first_slope >= 0) rule.slope = tables.slopes[request.first_slope + id.head];
    if (tables.sinks != nullptr) rule.sink = tables.sinks[id.head];
    if (tables.descales != nullptr) rule.descale = tables.descales[id.request * tables.heads.kv + kv_head];
    rule.scale = tables.scale * rule.descale.q * rule.descale.k;
    rule.lse_shift = rule.slope * token.lse_slopes;
    if (part() == 0)
      shared.queries[slot] = {
          id,
          rule,
          {request.setting, {q.magnitudes, rule.scale, rule.temperature, rule.slope, rule.descale}},
          q.fits_tf32 != 0 && !has_coarse_products(request.setting),
          request.setting.cap <= 0 && rule.bias_gain == 0};
    On::sync_block();
    Threads<On>::copy_rows(round.scratch.queries + On::block() * kTileRows, shared.queries);
  }

 private:
  /// This many threads convert each vector.
  static constexpr int kParts = kThreads / kLanes;
  static ORACLE_DEVICE int vector() { return On::thread() / kParts; }
  static ORACLE_DEVICE int part() { return On::thread() % kParts; }

  static ORACLE_DEVICE const KeySet& key_set_of(const Round& round, std::int64_t panel) {
    std::int64_t low = 0;
    for (std::int64_t high = round.key_set_count; high - low > 1;) {
      const std::int64_t middle = (low + high) / 2;
      (round.key_sets[middle].first_panel <= panel ? low : high) = middle;
    }
    return round.key_sets[low];
  }

  /// Copies `size` columns, and pads them with zeros.
  static ORACLE_DEVICE Widened widen(const TensorView tensor, std::int64_t token, int head, int size,
                                     int padded, float* target, std::int64_t stride) {
    Widened own;
    Magnitudes& sums = own.magnitudes;
    for (int first = part(); first < padded; first += kTileDepth) {
      float elements[kTileDepth / kParts] = {};
      if (size > 0) load_columns(tensor, token, head, first, kParts, size, elements);
      ORACLE_UNROLL
      for (int n = 0; n < kTileDepth / kParts; ++n) {
        const float element = first + n * kParts < size ? elements[n] : 0;
        target[(first + n * kParts) * stride] = element;
        const float magnitude =
            element == element ? std::abs(element) : std::numeric_limits<float>::infinity();
        sums.largest = std::max(sums.largest, magnitude);
        sums.nonzero += magnitude > 0 ? 1 : 0;
        sums.subnormal +=
            magnitude > 0 && magnitude < static_cast<float>(smallest_normal(tensor.dtype)) ? 1 : 0;
        own.fits_tf32 &= fits_tf32(magnitude) ? 1 : 0;
      }
    }
    return Threads<On>::across(kParts, own, [](const Widened& x, const Widened& y) {
      const Magnitudes &a = x.magnitudes, &b = y.magnitudes;
      return Widened{{std::max(a.largest, b.largest), a.nonzero + b.nonzero, a.subnormal + b.subnormal},
                     x.fits_tf32 & y.fits_tf32};
    });
  }
};

}  // namespace attnfuzz::oracle::gpu
