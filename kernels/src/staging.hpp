// The shape of a tensor-core tile, its shared memory, and the copies that fill it.
#pragma once

#include "tiles.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// The warps that share a tile, each with kWarpRows rows, and take kKeys keys at a time. Heads smaller than
/// kColumns are padded with zeros.
template <class ElementType, int kColumnCount, int kWarpCount, int kWarpRowCount, int kKeyCount,
          simt::Reuse kReuse>
struct Shape {
  using Element = ElementType;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kWarpRows = kWarpRowCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr simt::Reuse kKeyReuse = kReuse;
  static constexpr int kRows = kWarpCount * kWarpRows;
  static constexpr int kThreads = kWarpCount * kWarpSize;
  /// 16 spare bytes a row put the 8 rows that ldmatrix reads together in different banks.
  static constexpr int kPitch = kColumns + 8;
};

/// Calls `function` with a Shape for the type and head size of `args`.
template <template <class, int> class ShapeFor, class Function>
Status with_shape(const Arguments& args, Function function) {
  const bool small = args.qk_size <= 64;
  if (args.dtype == Dtype::fp16)
    return small ? function(ShapeFor<simt::Half, 64>{}) : function(ShapeFor<simt::Half, 128>{});
  return small ? function(ShapeFor<simt::BFloat16, 64>{}) : function(ShapeFor<simt::BFloat16, 128>{});
}

/// Where each key of one step lies. One thread works that out for all, so any page size costs the same.
template <class S>
struct alignas(16) KeyAddresses {
  const typename S::Element* k[S::kKeys];
  const typename S::Element* v[S::kKeys];
};

template <class S>
struct alignas(16) Staging {
  using Line = typename S::Element[S::kPitch];

  Line q[S::kRows];  ///< At the end, the output on its way to global memory.
  Line k[S::kKeys];
  Line v[S::kKeys];
  KeyAddresses<S> addresses[2];  ///< Of this step and the next, by turns.
  Row rows[S::kRows];
  Tile tile;  ///< Here rather than in registers, of which the accumulators leave too few.
};

/// How kThreads threads share the 16-byte pieces of kLines lines: each takes the same columns of several.
template <class S, int kLines, int kThreads>
struct Pieces {
  static constexpr int kPerLine = S::kColumns / 8;
  static constexpr int kLinesEach = kLines * kPerLine / kThreads;

  SIMT_DEVICE explicit Pieces(unsigned thread)
      : first_line(thread / kPerLine * kLinesEach), column(thread % kPerLine * 8) {}

  int first_line;
  int column;
};

/// Slots past `end` repeat the last key. The mask gives them no weight, and unlike whatever follows that key
/// in memory it is sure to be finite.
template <class S>
SIMT_DEVICE void locate_keys(const Arguments& args, const Tile& tile, int first, int end, int thread,
                             KeyAddresses<S>& addresses) {
  using Element = typename S::Element;
  for (int slot = thread; slot < S::kKeys; slot += S::kThreads) {
    const KeyOffsets offsets = locate_key(args, tile, lesser(first + slot, end - 1));
    addresses.k[slot] = static_cast<const Element*>(args.k.data) + offsets.k;
    addresses.v[slot] = static_cast<const Element*>(args.v.data) + offsets.v;
  }
}

template <class S>
SIMT_DEVICE void start_loading_keys(const typename S::Element* const* sources, int head_size, int thread,
                                    typename Staging<S>::Line* lines) {
  using Share = Pieces<S, S::kKeys, S::kThreads>;
  const Share share(thread);
  SIMT_UNROLL
  for (int i = 0; i < Share::kLinesEach; ++i) {
    const int line = share.first_line + i;
    simt::copy_async<S::kKeyReuse>(&lines[line][share.column], sources[line] + share.column,
                                   share.column < head_size);
  }
  simt::commit_copies();
}

/// Each warp loads its own rows, so one without any has nothing to do.
template <class S>
SIMT_DEVICE void start_loading_queries(const Arguments& args, int thread, Staging<S>& staging) {
  using Share = Pieces<S, S::kWarpRows, kWarpSize>;
  const Share share(thread % kWarpSize);
  const int first_row = thread / kWarpSize * S::kWarpRows;
  const int rows = staging.tile.rows;
  if (first_row >= rows) return;
  for (int i = 0; i < Share::kLinesEach; ++i) {
    const int line = first_row + share.first_line + i;
    const int64_t offset =
        offset_of(args.q, staging.rows[line].token, staging.rows[line].head) + share.column;
    simt::copy_async(&staging.q[line][share.column],
                     static_cast<const typename S::Element*>(args.q.data) + offset,
                     line < rows && share.column < args.qk_size);
  }
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
