// The shape of a tensor-core tile, its shared memory, and the copies that fill it.
#pragma once

#include "tiles.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// What limits a kernel's speed, and so how it is best to stage K and V.
enum class Limit { arithmetic, memory };

/// The warps that share a tile, each with kWarpRows rows, and take kKeys keys at a time. Heads smaller than
/// kColumns are padded with zeros.
template <class ElementType, int kColumnCount, int kWarpCount, int kWarpRowCount, int kKeyCount, Limit kLimit>
struct Shape {
  using Element = ElementType;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kWarpRows = kWarpRowCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr simt::Reuse kKeyReuse = kLimit == Limit::memory ? simt::Reuse::none : simt::Reuse::likely;
  static constexpr bool kSwizzled = kLimit == Limit::memory;
  static constexpr int kRows = kWarpCount * kWarpRows;
  static constexpr int kThreads = kWarpCount * kWarpSize;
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

struct Place {
  int line;
  int column;
};

/// Rows of Q, K or V, laid out so that the same 16-byte piece of 8 lines, which ldmatrix reads together, lies
/// in 8 different banks. Padding each line does that with the fewest registers. Swizzling, which permutes a
/// line's pieces by its index, keeps lines on multiples of 128 bytes, where cp.async fills them faster.
template <class S, int kLines>
struct alignas(128) Lines {
  static constexpr int kPitch = S::kColumns + (S::kSwizzled ? 0 : 8);
  typename S::Element elements[kLines * kPitch];

  /// The element at `base`, moved on by some lines and columns. Where those are constants, the compiler needs
  /// few addresses. Adding them must not carry from any bit of the column, nor from the line's lowest three.
  SIMT_DEVICE typename S::Element* at(Place base, int lines = 0, int columns = 0) {
    const int start = base.line * kPitch + base.column;
    if constexpr (S::kSwizzled) {
      const int swizzled = start ^ (base.line & 7) * 8 ^ (columns % 64 ^ lines % 8 * 8);
      return elements + swizzled + (lines * kPitch + columns / 64 * 64);
    } else {
      return elements + start + (lines * kPitch + columns);
    }
  }
};

template <class S>
struct Staging {
  Lines<S, S::kRows> q;  ///< At the end, the output on its way to global memory.
  Lines<S, S::kKeys> k;
  Lines<S, S::kKeys> v;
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
                                    Lines<S, S::kKeys>& lines) {
  using Share = Pieces<S, S::kKeys, S::kThreads>;
  const Share share(thread);
  SIMT_UNROLL
  for (int i = 0; i < Share::kLinesEach; ++i) {
    const int line = share.first_line + i;
    simt::copy_async<S::kKeyReuse>(lines.at({share.first_line, share.column}, i),
                                   sources[line] + share.column, share.column < head_size);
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
    simt::copy_async(staging.q.at({line, share.column}),
                     static_cast<const typename S::Element*>(args.q.data) + offset,
                     line < rows && share.column < args.qk_size);
  }
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
