// Finds the keys whose gradients a block computes, and the rows that see them.
#pragma once

#include "gradients.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// Divides the keys into tiles. As in Call, a slot is a place in the grid for one tile, and may stay empty.
struct KeyGrid {
  int64_t slots;
  int slots_per_request;  ///< This is 0 if the lengths are so uneven that slots follow cu_seqlens_k.
  /// The requests of a section take turns in the grid. Under a causal mask, a section thus starts with its
  /// longest tiles and ends with its shortest, while its tiles still share their rows in L2.
  int section_requests;
};

/// A section has about two blocks for each multiprocessor of a large GPU.
constexpr int64_t kSectionTiles = 256;

inline KeyGrid key_grid_of(const BackwardArguments& arguments, int tile_keys) {
  const Arguments& args = arguments.forward;
  const int per_request = divide_up(lesser(args.max_seqlen_k, arguments.total_k), tile_keys);
  const int64_t even = int64_t{per_request} * args.batch;
  const int64_t uneven = int64_t{arguments.total_k} / tile_keys + args.batch;
  if (even == 0) return {};
  if (even > 2 * uneven) return {uneven};
  return {even, per_request,
          static_cast<int>(divide_up(kSectionTiles, int64_t{per_request} * args.kv_heads))};
}

struct KeyCall : BackwardCall {
  KeyGrid grid;

  int64_t key_tiles() const { return grid.slots * args.kv_heads; }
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
  int64_t tile;
};

template <int kKeys>
SIMT_DEVICE SlotOwner owner_of(const Arguments& args, const KeyGrid& grid, int64_t slot) {
  if (grid.slots_per_request != 0) {
    const int64_t section_slots = int64_t{grid.section_requests} * grid.slots_per_request;
    const auto first = static_cast<int>(slot / section_slots * grid.section_requests);
    const int requests = lesser(grid.section_requests, args.batch - first);
    const auto turn = static_cast<int>(slot % section_slots);
    return {first + turn % requests, turn / requests};
  }
  // Each request gets one extra slot, which makes up for rounding the division down.
  const auto first_slot = [&](int request) { return int64_t{args.cu_seqlens_k[request]} / kKeys + request; };
  const int request = first_where(args.batch - 1, [&](int i) { return first_slot(i + 1) > slot; });
  return {request, slot - first_slot(request)};
}

template <int kKeys>
SIMT_DEVICE KeyTile find_key_tile(const KeyCall& call, int64_t index) {
  const Arguments& args = call.args;
  const SlotOwner owner = owner_of<kKeys>(args, call.grid, index / args.kv_heads);
  Tile rows{owner.request, static_cast<int>(index % args.kv_heads)};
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
