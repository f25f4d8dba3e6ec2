// The shape of a tensor-core tile, its shared memory, and the copies that fill it.
#pragma once

#include <type_traits>

#include "tiles.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// The resource that bounds a kernel's speed, which decides how it stages K and V.
enum class Limit { arithmetic, memory };

/// The raw bits of an element, for code that only moves it and need not know its type.
using Bits16 = std::uint16_t;
using Bits8 = std::uint8_t;

/// The number of elements in a piece, which is the 16 bytes that one cp.async copies.
template <class T>
constexpr int kPieceOf = 16 / sizeof(T);

/// A tile takes kKeys keys at a time. Each of its warps has kWarpRows rows and at most 128 columns of V, so a
/// wider V takes several warps for the same rows. Smaller heads are padded with zeros.
template <class StoredType, int kQkColumnCount, int kVColumnCount, int kRowCount, int kWarpRowCount,
          int kKeyCount, Limit kLimit>
struct Shape {
  using Stored = StoredType;  ///< The stored type of K and V.
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr int kQkColumns = kQkColumnCount;
  static constexpr int kVColumns = kVColumnCount;
  static constexpr int kRows = kRowCount;
  static constexpr int kWarpRows = kWarpRowCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kWarpColumns = kVColumns < 128 ? kVColumns : 128;
  static constexpr int kWarpsPerRow = kVColumns / kWarpColumns;
  static constexpr int kThreads = kRows / kWarpRows * kWarpsPerRow * kWarpSize;
  /// A V this wide is usually a slice of K, as in MLA, so the same memory is read twice.
  static constexpr bool kWide = kWarpsPerRow > 1;
  static constexpr simt::Reuse kKeyReuse =
      kLimit == Limit::memory && !kWide ? simt::Reuse::none : simt::Reuse::likely;
  static constexpr bool kSwizzled = kLimit == Limit::memory;
  static constexpr bool kSpareRegisters = kLimit == Limit::memory;
  /// Converting FP8 takes about as long as loading it. A warp that does so hides the block table's latency
  /// behind its products, and uses warp barriers so that it never waits for other warps.
  static constexpr bool kHurried = kLimit == Limit::memory && kFp8;
  /// A second copy of the main loop is worth its compile time only for the commonest calls.
  static constexpr bool kHasLeanLoop = kLimit == Limit::arithmetic && !kFp8 && kQkColumns == kVColumns;

  static bool fits(const Arguments& args) {
    return is_fp8(kv_dtype_of(args)) == kFp8 && args.qk_size <= kQkColumns && args.v_size <= kVColumns;
  }
};

/// Calls `function` with the first shape that fits `args`. The caller has checked that one of them does.
template <class First, class... Others, class Function>
Status with_shape(const Arguments& args, Function function) {
  if constexpr (sizeof...(Others) > 0) {
    if (!First::fits(args)) return with_shape<Others...>(args, function);
  }
  return function(First{});
}

/// The address of each key in one step. One thread computes each for all, so every page size costs the same.
template <class S>
struct alignas(16) KeyAddresses {
  const typename S::Stored* k[S::kKeys];
  const typename S::Stored* v[S::kKeys];
};

struct Place {
  int line;
  int column;
};

/// Rows ("lines") of Q, K or V in shared memory. ldmatrix reads the same 16-byte piece of 8 lines at once,
/// and the layout puts those in different banks. Padding each line does that with the fewest registers.
/// Swizzling permutes a line's pieces, which keeps lines aligned to 128 bytes, where cp.async is faster.
template <class T, int kLineCount, int kColumnCount, bool kSwizzled>
struct alignas(128) Lines {
  static constexpr int kLines = kLineCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kPiece = kPieceOf<T>;
  static constexpr int kPitch = kColumns + (kSwizzled ? 0 : kPiece);
  T elements[kLines * kPitch];

  /// Returns the element at `base` plus an offset. Constant offsets let the compiler share address registers.
  /// Adding the offset must not carry out of any bit of the column, or out of the line's lowest three bits.
  SIMT_DEVICE T* at(Place base, int lines = 0, int columns = 0) {
    const int start = base.line * kPitch + base.column;
    if constexpr (kSwizzled) {
      constexpr int kBanks = 8 * kPiece;
      const int swizzled = start ^ (base.line & 7) * kPiece ^ (columns % kBanks ^ lines % 8 * kPiece);
      return elements + swizzled + (lines * kPitch + columns / kBanks * kBanks);
    } else {
      return elements + start + (lines * kPitch + columns);
    }
  }
};

/// One lane's part of a tile of 16 rows by 8 keys.
struct alignas(16) LaneDots {
  float of[4];
};

/// Warps with the same rows each multiply some of the columns of Q and K, and add up their results here.
template <class S>
struct PartialDots {
  LaneDots dots[S::kWarpsPerRow][S::kKeys / 8][kWarpSize];
};

struct NoPartialDots {};

template <class S>
struct Staging : std::conditional_t<S::kWide, PartialDots<S>, NoPartialDots> {
  /// After the main loop, this buffer stages the output on its way to global memory.
  Lines<Bits16, S::kRows, S::kQkColumns, S::kSwizzled> q;
  Lines<typename S::Stored, S::kKeys, S::kQkColumns, S::kSwizzled> k;
  Lines<typename S::Stored, S::kKeys, S::kVColumns, S::kSwizzled> v;
  KeyAddresses<S> addresses[2];  ///< Double-buffered for this step and the next.
  Row rows[S::kRows];
  Tile tile;  ///< It is kept here because the accumulators leave too few registers for it.
  float tanh_gain;
};

/// Divides the 16-byte pieces of kLines lines among kThreads threads. Each thread takes the same columns of
/// several lines. Lines longer than 256 bytes are cut into panels, which are all divided in the same way.
template <class T, int kLines, int kColumns, int kThreads>
struct Pieces {
  static constexpr int kPerLine = kColumns / kPieceOf<T> % 16 == 0 ? 16 : 8;
  static constexpr int kPanel = kPerLine * kPieceOf<T>;
  static constexpr int kLinesEach = kLines * kPerLine / kThreads;

  SIMT_DEVICE explicit Pieces(unsigned thread)
      : first_line(thread / kPerLine * kLinesEach), column(thread % kPerLine * kPieceOf<T>) {}

  int first_line;
  int column;
};

/// The wide shape also serves heads a third of its size, so it skips the panels that hold only padding.
template <class S>
SIMT_DEVICE bool skips_panel(int first_column, int head_size) {
  return S::kWide && first_column >= head_size;
}

/// Finds the addresses of one thread's keys in a step. Block table loads need not finish until `publish`.
template <class S>
class KeyFinder {
 public:
  SIMT_DEVICE explicit KeyFinder(int thread) : thread_(thread) {}

  /// Lines past `end` repeat the last key. The mask gives them zero weight, and that key is known to be
  /// finite, unlike whatever follows it in memory.
  SIMT_STAGE void look_up(const Arguments& args, const Tile& tile, int first, int end) {
    if (thread_ >= S::kKeys) return;
    SIMT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      slots_[i] = look_up_key(args, tile, lesser(first + line(i), end - 1));
    }
  }

  SIMT_STAGE void publish(const Arguments& args, const Tile& tile, KeyAddresses<S>& addresses) const {
    using Stored = typename S::Stored;
    if (thread_ >= S::kKeys) return;
    SIMT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const KeyOffsets offsets = offsets_of(args, tile, slots_[i]);
      addresses.k[line(i)] = static_cast<const Stored*>(args.k.data) + offsets.k;
      addresses.v[line(i)] = static_cast<const Stored*>(args.v.data) + offsets.v;
    }
  }

 private:
  static constexpr int kCount = divide_up(S::kKeys, S::kThreads);

  SIMT_DEVICE int line(int i) const { return i * S::kThreads + thread_; }

  int thread_;
  KeySlot slots_[kCount] = {};
};

template <class S>
SIMT_DEVICE void locate_keys(const Arguments& args, const Tile& tile, int first, int end, int thread,
                             KeyAddresses<S>& addresses) {
  KeyFinder<S> finder(thread);
  finder.look_up(args, tile, first, end);
  finder.publish(args, tile, addresses);
}

template <class S, class T, int kColumns>
SIMT_DEVICE void start_loading_keys(const T* const* sources, int head_size, int thread,
                                    Lines<T, S::kKeys, kColumns, S::kSwizzled>& lines) {
  using Share = Pieces<T, S::kKeys, kColumns, S::kThreads>;
  const Share share(thread);
  // A cp.async delays later reads of shared memory, so read all the addresses first if registers allow.
  const T* fetched[Share::kLinesEach];
  if constexpr (S::kSpareRegisters) {
    SIMT_UNROLL
    for (int i = 0; i < Share::kLinesEach; ++i) fetched[i] = sources[share.first_line + i];
  }
  SIMT_UNROLL
  for (int i = 0; i < Share::kLinesEach; ++i) {
    const T* source = (S::kSpareRegisters ? fetched[i] : sources[share.first_line + i]) + share.column;
    SIMT_UNROLL
    for (int panel = 0; panel < kColumns; panel += Share::kPanel) {
      if (skips_panel<S>(panel, head_size)) break;
      simt::copy_async<S::kKeyReuse>(lines.at({share.first_line, share.column}, i, panel), source + panel,
                                     share.column + panel < head_size);
    }
  }
  simt::commit_copies();
}

/// Each warp loads its own rows of Q, so a warp without rows returns at once.
template <class S>
SIMT_DEVICE void start_loading_queries(const Arguments& args, int thread, Staging<S>& staging) {
  constexpr int kThreads = S::kWarpsPerRow * kWarpSize;
  using Share = Pieces<Bits16, S::kWarpRows, S::kQkColumns, kThreads>;
  const Share share(thread % kThreads);
  const int first_row = thread / kThreads * S::kWarpRows;
  const int rows = staging.tile.rows;
  if (first_row >= rows) return;
  for (int i = 0; i < Share::kLinesEach; ++i) {
    const int line = first_row + share.first_line + i;
    const int64_t offset = offset_of(args.q, staging.rows[line].token, staging.rows[line].head);
    for (int panel = 0; panel < S::kQkColumns; panel += Share::kPanel) {
      const int column = panel + share.column;
      simt::copy_async(staging.q.at({line, column}),
                       static_cast<const Bits16*>(args.q.data) + offset + column,
                       line < rows && column < args.qk_size);
    }
  }
}

/// ldmatrix gives a lane the FP8 columns 4i to 4i + 3 of K, where mma expects 2i, 2i + 1, 2i + 8 and 2i + 9.
/// The order of columns does not matter to a dot product, so this permutes Q's columns to match.
template <class S>
SIMT_DEVICE void load_queries_for_fp8(const Arguments& args, int thread, Staging<S>& staging) {
  constexpr int kPerLine = S::kQkColumns / 16;
  const int column = thread % kPerLine * 16;
  const int first_line = thread / kPerLine;
  SIMT_UNROLL
  for (int lines = 0; lines < S::kRows; lines += S::kThreads / kPerLine) {
    const int line = first_line + lines;
    simt::Bytes16 low{};
    simt::Bytes16 high{};
    if (line < staging.tile.rows && column < args.qk_size) {
      const Row& row = staging.rows[line];
      const Bits16* source =
          static_cast<const Bits16*>(args.q.data) + offset_of(args.q, row.token, row.head) + column;
      low = simt::load_vector<simt::Bytes16>(source);
      high = simt::load_vector<simt::Bytes16>(source + 8);
    }
    SIMT_UNROLL
    for (int i = 0; i < 2; ++i) {
      simt::store_vector(staging.q.at({line, column + 8 * i}),
                         simt::Bytes16{{low.words[i], low.words[i + 2], high.words[i], high.words[i + 2]}});
    }
  }
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
