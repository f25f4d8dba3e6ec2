// Wrappers for wgmma, an asynchronous product of 64 rows that a warpgroup starts and later waits for.
//
// Warp w of the group holds rows 16 * w to 16 * w + 15. Each 8 columns are spread over its lanes as for mma.
#pragma once

#include <type_traits>

#include "../src/staging.hpp"
#include "async.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

constexpr int kWarpgroupSize = 4 * kWarpSize;

/// Lines of Q, K or V, cut into panels of 64 columns whose 16-byte pieces are permuted by the line's index.
/// That is the 128-byte swizzle of both wgmma and bulk copies.
template <int kLineCount, int kColumnCount>
struct alignas(1024) Panels {
  static constexpr int kLines = kLineCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kWidth = 64;
  Bits16 elements[kColumns / kWidth][kLines][kWidth];

  SIMT_DEVICE Bits16* at(unsigned line, unsigned column) {
    return &elements[column / kWidth][line][column % kWidth ^ line % 8 * 8];
  }
  /// This has the form of Lines::at, so that the portable kernels' copies can fill panels too.
  SIMT_DEVICE Bits16* at(Place base, int lines = 0, int columns = 0) {
    return at(base.line + lines % 8, base.column + columns % kWidth) +
           (columns / kWidth * kLines + lines / 8 * 8) * kWidth;
  }

  /// The low word of a wgmma descriptor: the start address and the distance between panels, in 16-byte units.
  SIMT_DEVICE uint32_t descriptor() const { return shared_address(this) / 16 | kLines * 8 << 16; }
  /// The offset that advances a descriptor. `lines` must be a multiple of 8, and `columns` a multiple of 16.
  static SIMT_DEVICE constexpr uint32_t step(int lines, int columns) {
    return (columns / kWidth * kLines + lines) * 8 + columns % kWidth / 8;
  }
};

/// Stores a warp's 16 lines of 64 columns from `first_line` on. The words are pairs in an accumulator's
/// order.
template <class Buffer>
SIMT_DEVICE void store_fragments(const uint32_t (&words)[16], Buffer& buffer, int first_line, int lane) {
  SIMT_UNROLL
  for (int i = 0; i < 16; i += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(buffer.at(first_line + lane % 16, 4 * i + lane / 16 * 8))),
                   "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3])
                 : "memory");
  }
}

/// Adds the high word, which selects the 128-byte swizzle and a stride of 1,024 bytes per eight lines.
SIMT_DEVICE std::uint64_t whole_descriptor(uint32_t low) { return std::uint64_t{64U | 1U << 30} << 32 | low; }

/// Call this before a wgmma whose registers other instructions have touched.
SIMT_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
SIMT_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

template <int kPendingGroups>
SIMT_DEVICE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPendingGroups) : "memory");
}

/// Keeps the compiler from moving uses of these registers across a wait.
template <int kCount>
SIMT_DEVICE void pin(float (&registers)[kCount]) {
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i]) : : "memory");
}

template <int kCount>
SIMT_DEVICE void pin(uint32_t (&registers)[kCount]) {
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i]) : : "memory");
}

/// Calls `function(element, column)` for each of a lane's accumulators in the r-th of its two rows. The
/// column is counted from the lane's first, which is 2 * (lane % 4).
template <int kCount, class Function>
SIMT_DEVICE void each_in_row(float (&elements)[kCount], int r, Function function) {
  SIMT_UNROLL
  for (int n = 0; n < kCount / 4; ++n) {
    function(elements[4 * n + 2 * r], 8 * n);
    function(elements[4 * n + 2 * r + 1], 8 * n + 1);
  }
}

template <int kCount>
SIMT_DEVICE void scale_rows(float (&elements)[kCount], const float (&factors)[2]) {
  SIMT_UNROLL
  for (int r = 0; r < 2; ++r) each_in_row(elements, r, [&](float& x, int) { x *= factors[r]; });
}

/// The axis of an operand in shared memory over which a product sums.
enum class Over { columns, lines };
/// Whether a product replaces the accumulators or adds to them.
enum class Result { replaces, adds };

// clang-format off
// NOLINTBEGIN(bugprone-branch-clone): the check does not compare the text of two asm statements.
#define ATTNFUZZ_4(d, i) "+f"((d)[i]), "+f"((d)[(i) + 1]), "+f"((d)[(i) + 2]), "+f"((d)[(i) + 3])
#define ATTNFUZZ_16(d, i) \
  ATTNFUZZ_4(d, i), ATTNFUZZ_4(d, (i) + 4), ATTNFUZZ_4(d, (i) + 8), ATTNFUZZ_4(d, (i) + 12)
#define ATTNFUZZ_32(d, i) ATTNFUZZ_16(d, i), ATTNFUZZ_16(d, (i) + 16)
#define ATTNFUZZ_FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTNFUZZ_FIRST_64 ATTNFUZZ_FIRST_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTNFUZZ_WGMMA(shape, operands, ...) \
  if constexpr (std::is_same_v<Element, simt::Half>) { \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

/// Starts a product of 64 x 16 by 16 x kN elements, where kN is 64 or 128. The operands are descriptors.
template <class Element, int kN, Over kLeft, Over kRight, Result kResult = Result::adds>
SIMT_DEVICE void multiply(float* sums, uint32_t left, uint32_t right) {
#define ATTNFUZZ_INPUTS "l"(whole_descriptor(left)), "l"(whole_descriptor(right)), \
  "n"(static_cast<int>(kResult)), "n"(static_cast<int>(kLeft)), "n"(static_cast<int>(kRight))
  if constexpr (kN == 64) {
    ATTNFUZZ_WGMMA("m64n64k16", "{" ATTNFUZZ_FIRST_32 "}, %32, %33, %34, 1, 1, %35, %36;",
                   ATTNFUZZ_32(sums, 0) : ATTNFUZZ_INPUTS)
  } else {
    ATTNFUZZ_WGMMA("m64n128k16", "{" ATTNFUZZ_FIRST_64 "}, %64, %65, %66, 1, 1, %67, %68;",
                   ATTNFUZZ_32(sums, 0), ATTNFUZZ_32(sums, 32) : ATTNFUZZ_INPUTS)
  }
#undef ATTNFUZZ_INPUTS
}

/// The same, with a left operand in four registers.
template <class Element, int kN, Over kRight, Result kResult = Result::adds>
SIMT_DEVICE void multiply(float* sums, const uint32_t* left, uint32_t right) {
#define ATTNFUZZ_INPUTS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(whole_descriptor(right)), \
  "n"(static_cast<int>(kResult)), "n"(static_cast<int>(kRight))
  if constexpr (kN == 64) {
    ATTNFUZZ_WGMMA("m64n64k16", "{" ATTNFUZZ_FIRST_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;",
                   ATTNFUZZ_32(sums, 0) : ATTNFUZZ_INPUTS)
  } else {
    ATTNFUZZ_WGMMA("m64n128k16", "{" ATTNFUZZ_FIRST_64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;",
                   ATTNFUZZ_32(sums, 0), ATTNFUZZ_32(sums, 32) : ATTNFUZZ_INPUTS)
  }
#undef ATTNFUZZ_INPUTS
}
// NOLINTEND(bugprone-branch-clone)
// clang-format on

#undef ATTNFUZZ_WGMMA
#undef ATTNFUZZ_FIRST_64
#undef ATTNFUZZ_FIRST_32
#undef ATTNFUZZ_32
#undef ATTNFUZZ_16
#undef ATTNFUZZ_4

/// Starts the dot products of 64 lines of a `Left` with all lines of a `Right`, over all the columns of that.
template <class Element, class Left, class Right, Result kResult = Result::replaces>
SIMT_DEVICE void start_dots(float (&dots)[Right::kLines / 2], uint32_t left, uint32_t right) {
  multiply<Element, Right::kLines, Over::columns, Over::columns, kResult>(dots, left, right);
  SIMT_UNROLL
  for (int column = 16; column < Right::kColumns; column += 16) {
    multiply<Element, Right::kLines, Over::columns, Over::columns>(dots, left + Left::step(0, column),
                                                                   right + Right::step(0, column));
  }
}

/// Starts to add the weighted sum of the lines of a `Right` to each of 64 rows.
template <class Element, class Right>
SIMT_DEVICE void start_weighted_sums(float* sums, const uint32_t (&weights)[Right::kLines / 4],
                                     uint32_t right) {
  constexpr int kN = lesser(Right::kColumns, 128);
  SIMT_UNROLL
  for (int line = 0; line < Right::kLines; line += 16) {
    SIMT_UNROLL
    for (int column = 0; column < Right::kColumns; column += kN)
      multiply<Element, kN, Over::lines>(sums + column / 2, weights + line / 4,
                                         right + Right::step(line, column));
  }
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
