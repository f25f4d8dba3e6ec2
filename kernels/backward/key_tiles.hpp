// Finds the keys whose gradients a block computes, and the rows that see them.
#pragma once

#include "gradients.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// Divides the keys into tiles. As in Call, a slot is a place in the grid for one tile, and may stay empty.
///
/// A band is a few consecutive slots of one KV head. Its blocks start at about the same time, so they can
/// share their rows in L2. The first bands of all requests come first, since a causal mask gives them the
/// most rows.
struct KeyGrid {
  int64_t bands;  ///< For each KV head.
  int band_slots;
  bool even;  ///< Whether all requests have the same number of bands. If not, slots follow cu_seqlens_k.
};

constexpr int kBandSlots = 4;

inline KeyGrid key_grid_of(const BackwardArguments& arguments, int tile_keys) {
  const Arguments& args = arguments.forward;
  const int per_request = divide_up(lesser(args.max_seqlen_k, arguments.total_k), tile_keys);
  const int band_slots = clamped(per_request, 1, kBandSlots);
  const int64_t even = int64_t{divide_up(per_request, band_slots)} * args.batch;
  const auto uneven = divide_up<int64_t>(int64_t{arguments.total_k} / tile_keys + args.batch, band_slots);
  if (even <= 2 * uneven) return {even, band_slots, true};
  return {uneven, band_slots, false};
}

struct KeyCall : BackwardCall {
  KeyGrid grid;

  int64_t key_tiles() const { return grid.bands * grid.band_slots * args.kv_heads; }
};

struct KeyTile {
  Span keys;  ///< It is empty in an empty slot.
  /// The keys of the tile that any row sees. No other key is read, because it need not be finite.
  Span seen;
  Tile rows;  ///< All the rows that see any of these keys.
};

/// The first index below `count` where `holds` is true, or else `count`. It must be true from there on.
template <class Predicate>
SIMT_DEVICE int first_where(int count, Predicate holds) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (holds(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

struct SlotOwner {
  int request;
  int kv_head;
  int64_t tile;  ///< Within the request. It is out of range in an empty slot.
};

template <int kKeys>
SIMT_DEVICE SlotOwner owner_of(const Arguments& args, const KeyGrid& grid, int64_t index) {
  const int64_t place = index % grid.band_slots;
  const auto kv_head = static_cast<int>(index / grid.band_slots % args.kv_heads);
  const int64_t band = index / grid.band_slots / args.kv_heads;
  if (grid.even)
    return {static_cast<int>(band % args.batch), kv_head, band / args.batch * grid.band_slots + place};
  // Each request gets one extra slot, which makes up for rounding the division down.
  const auto first_slot = [&](int request) { return int64_t{args.cu_seqlens_k[request]} / kKeys + request; };
  const int64_t slot = band * grid.band_slots + place;
  const int request = first_where(args.batch - 1, [&](int i) { return first_slot(i + 1) > slot; });
  return {request, kv_head, slot - first_slot(request)};
}

template <int kKeys>
SIMT_DEVICE KeyTile find_key_tile(const KeyCall& call, int64_t index) {
  const Arguments& args = call.args;
  const SlotOwner owner = owner_of<kKeys>(args, call.grid, index);
  Tile rows{owner.request, owner.kv_head};
  rows.first_token = args.cu_seqlens_q[rows.request];
  rows.q_len = args.cu_seqlens_q[rows.request + 1] - rows.first_token;
  rows.first_key = args.cu_seqlens_k[rows.request];
  rows.kv_len = args.seqused_k != nullptr ? args.seqused_k[rows.request]
                                          : args.cu_seqlens_k[rows.request + 1] - rows.first_key;
  if (owner.tile < 0 || owner.tile * kKeys >= rows.kv_len) return {};
  const auto first = static_cast<int>(owner.tile * kKeys);
  const Span keys{first, lesser(first + kKeys, rows.kv_len)};

  const auto seen_by = [&](int token) {
    return visible_keys(args, position_of(args, token, rows.q_len, rows.kv_len), rows.kv_len);
  };
  const int begin = first_where(rows.q_len, [&](int token) { return seen_by(token).end > keys.begin; });
  const int end = first_where(rows.q_len, [&](int token) { return seen_by(token).begin >= keys.end; });
  if (end <= begin) return {keys, {}, rows};
  rows.first_row = begin * call.group;
  rows.rows = (end - begin) * call.group;
  return {keys, Span{seen_by(begin).begin, seen_by(end - 1).end}.within(keys), rows};
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
