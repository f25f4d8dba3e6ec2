// Finds the rows that a block computes, and the addresses of their keys.
//
// The rows of one request and KV head are its tokens times the query heads of the group, heads varying
// fastest. A block takes a tile of consecutive rows, so a whole group shares each load of K and V.
#pragma once

#include "scores.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// The parameters of a kernel.
struct Call {
  Arguments args;
  Scoring scoring;
  int group;
  /// A slot is a place in the grid for one tile. The host only has bounds on lengths, so some stay empty.
  int64_t slots;
  /// This is 0 if the lengths are so uneven that slots are assigned from cu_seqlens_q; see `first_slot_of`.
  int slots_per_request;
  Dtype q_dtype = q_dtype_of(args);
  Dtype kv_dtype = kv_dtype_of(args);

  int64_t tiles() const { return slots * args.kv_heads; }
};

inline Call call_of(const Arguments& args, int tile_rows) {
  const int group = args.q_heads / args.kv_heads;
  const int per_request = divide_up(lesser(args.max_seqlen_q, args.total_q) * group, tile_rows);
  const int64_t even = int64_t{per_request} * args.batch;
  const int64_t uneven = int64_t{args.total_q} * group / tile_rows + args.batch;
  // Finding the request of an uneven slot takes a search, which is worth some empty slots to avoid.
  if (even <= 2 * uneven) return {args, scoring_of(args), group, even, per_request};
  return {args, scoring_of(args), group, uneven, 0};
}

struct Tile {
  int request;
  int kv_head;
  int first_row;
  int rows;         ///< 0 in an empty slot.
  int first_token;  ///< The request's first token in packed Q.
  int q_len;
  int first_key;  ///< The request's first key in packed K and V.
  int kv_len;
};

/// Each request gets one extra slot, which makes up for rounding the division down.
template <int kRows>
SIMT_DEVICE int64_t first_slot_of(const Call& call, int request) {
  return int64_t{call.args.cu_seqlens_q[request]} * call.group / kRows + request;
}

template <int kRows>
SIMT_DEVICE int request_of_uneven(const Call& call, int64_t slot) {
  int low = 0;
  for (int high = call.args.batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (first_slot_of<kRows>(call, middle) <= slot ? low : high) = middle;
  }
  return low;
}

template <int kRows>
SIMT_DEVICE Tile find_tile(const Call& call, int64_t index) {
  const Arguments& args = call.args;
  Tile tile{};
  tile.kv_head = static_cast<int>(index % args.kv_heads);
  // Go backwards, so that under a causal mask long tiles start first and short ones fill the last wave.
  const int64_t slot = call.slots - 1 - index / args.kv_heads;
  const bool even = call.slots_per_request != 0;
  tile.request =
      even ? static_cast<int>(slot / call.slots_per_request) : request_of_uneven<kRows>(call, slot);
  const int64_t first_slot =
      even ? int64_t{tile.request} * call.slots_per_request : first_slot_of<kRows>(call, tile.request);

  tile.first_token = args.cu_seqlens_q[tile.request];
  tile.q_len = args.cu_seqlens_q[tile.request + 1] - tile.first_token;
  const int64_t first_row = (slot - first_slot) * kRows;
  const int64_t rows_left = int64_t{tile.q_len} * call.group - first_row;
  if (first_row < 0 || rows_left <= 0) return tile;
  tile.first_row = static_cast<int>(first_row);
  tile.rows = static_cast<int>(lesser<int64_t>(rows_left, kRows));

  if (args.block_table.page_size == 0) tile.first_key = args.cu_seqlens_k[tile.request];
  tile.kv_len = args.seqused_k != nullptr
                    ? args.seqused_k[tile.request]
                    : args.cu_seqlens_k[tile.request + 1] - args.cu_seqlens_k[tile.request];
  return tile;
}

SIMT_DEVICE int position_in(const Call& call, const Tile& tile, int row) {
  return position_of(call.args, (tile.first_row + row) / call.group, tile.q_len, tile.kv_len);
}

/// The keys that any row of the tile sees. No other key may be read, because its page may have been freed.
SIMT_DEVICE Span keys_of(const Call& call, const Tile& tile) {
  return {visible_keys(call.args, position_in(call, tile, 0), tile.kv_len).begin,
          visible_keys(call.args, position_in(call, tile, tile.rows - 1), tile.kv_len).end};
}

struct Row {
  RowScoring scoring;
  int token;  ///< In packed Q.
  int head;
};

SIMT_DEVICE double qk_descale_of(const Arguments& args, const Tile& tile) {
  return double{factor_of(args.q_descale, tile.request, tile.kv_head)} *
         factor_of(args.k_descale, tile.request, tile.kv_head);
}

/// The factor that turns one of the tile's dot products into the argument of the cap's tanh.
SIMT_DEVICE float tanh_gain_of(const Call& call, const Tile& tile) {
  return static_cast<float>(call.scoring.tanh_gain * qk_descale_of(call.args, tile));
}

/// Rows past the tile's last are padding, and see no key.
SIMT_DEVICE Row row_of(const Call& call, const Tile& tile, int row, double descale = 1) {
  if (row >= tile.rows) return {};
  const int token = tile.first_token + (tile.first_row + row) / call.group;
  const int head = tile.kv_head * call.group + (tile.first_row + row) % call.group;
  const int position = position_in(call, tile, row);
  return {row_scoring(call.args, call.scoring, tile.request, head, position, tile.kv_len, descale), token,
          head};
}

/// One row of a tree mask. It is read only within the keys that the row may see.
struct TreeRow {
  const std::uint8_t* data;
  int64_t start;
  int64_t key_stride;
  Span keys;

  SIMT_DEVICE bool hides(int key) const { return keys.holds(key) && data[start + key * key_stride] == 0; }
};

SIMT_DEVICE TreeRow tree_row_of(const TreeMask& mask, const Tile& tile, const Row& row) {
  const int64_t start = tile.request * mask.request_stride + (row.token - tile.first_token) * mask.row_stride;
  return {mask.data, start, mask.key_stride, row.scoring.keys};
}

SIMT_DEVICE float v_descale_of(const Arguments& args, const Tile& tile) {
  return factor_of(args.v_descale, tile.request, tile.kv_head);
}

/// The offsets of a key's first column, in elements from the start of K and of V.
struct KeyOffsets {
  int64_t k;
  int64_t v;
};

/// A key's page, and its token within that page. Packed keys are all on page 0.
struct KeySlot {
  int page;
  int token;
};

SIMT_DEVICE KeySlot look_up_key(const Arguments& args, const Tile& tile, int key) {
  const BlockTable& table = args.block_table;
  if (table.page_size == 0) return {0, tile.first_key + key};
  const int page =
      table.data[tile.request * table.request_stride + key / table.page_size * table.entry_stride];
  return {page, key % table.page_size};
}

SIMT_DEVICE KeyOffsets offsets_of(const Arguments& args, const Tile& tile, KeySlot slot) {
  const int64_t page = slot.page;
  return {page * args.k.page_stride + offset_of(args.k, slot.token, tile.kv_head),
          page * args.v.page_stride + offset_of(args.v, slot.token, tile.kv_head)};
}

SIMT_DEVICE KeyOffsets locate_key(const Arguments& args, const Tile& tile, int key) {
  return offsets_of(args, tile, look_up_key(args, tile, key));
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
