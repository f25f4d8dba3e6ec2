// Wrappers for wgmma, an asynchronous product of 64 rows that a warpgroup starts and later waits for.
//
// Warp w of the group holds rows 16 * w to 16 * w + 15. Each 8 columns are spread over its lanes as for mma.
#pragma once

#include <type_traits>

#include "async.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// Lines of Q, K or V, cut into panels of 64 columns whose 16-byte pieces are permuted by the line's index.
/// That is the 128-byte swizzle of both wgmma and bulk copies.
template <class Element, int kLines, int kColumns>
struct alignas(1024) Panels {
  static constexpr int kWidth = 64;
  Element elements[kColumns / kWidth][kLines][kWidth];

  SIMT_DEVICE Element* at(unsigned line, unsigned column) {
    return &elements[column / kWidth][line][column % kWidth ^ line % 8 * 8];
  }

  /// The low word of a wgmma descriptor: the start address and the distance between panels, in 16-byte units.
  SIMT_DEVICE uint32_t descriptor() const { return shared_address(this) / 16 | kLines * 8 << 16; }
  /// The offset that advances a descriptor. `lines` must be a multiple of 8, and `columns` a multiple of 16.
  static SIMT_DEVICE constexpr uint32_t step(int lines, int columns) {
    return (columns / kWidth * kLines + lines) * 8 + columns % kWidth / 8;
  }
};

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

/// Computes Q times K transposed for 16 columns and 128 keys. It overwrites `dots` unless kAdds is set.
template <class Element, bool kAdds>
SIMT_DEVICE void multiply_keys(float (&dots)[64], uint32_t q, uint32_t k) {
  ATTNFUZZ_WGMMA("m64n128k16", "{" ATTNFUZZ_FIRST_64 "}, %64, %65, %66, 1, 1, 0, 0;",
                 ATTNFUZZ_32(dots, 0), ATTNFUZZ_32(dots, 32)
                 : "l"(whole_descriptor(q)), "l"(whole_descriptor(k)), "n"(kAdds ? 1 : 0))
}

/// out += weights times v, over 16 keys.
template <class Element>
SIMT_DEVICE void multiply_values(float (&out)[64], const uint32_t* weights, uint32_t v) {
  ATTNFUZZ_WGMMA("m64n128k16", "{" ATTNFUZZ_FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;",
                 ATTNFUZZ_32(out, 0), ATTNFUZZ_32(out, 32)
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(whole_descriptor(v)))
}

template <class Element>
SIMT_DEVICE void multiply_values(float (&out)[32], const uint32_t* weights, uint32_t v) {
  ATTNFUZZ_WGMMA("m64n64k16", "{" ATTNFUZZ_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;",
                 ATTNFUZZ_32(out, 0)
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(whole_descriptor(v)))
}
// NOLINTEND(bugprone-branch-clone)
// clang-format on

#undef ATTNFUZZ_WGMMA
#undef ATTNFUZZ_FIRST_64
#undef ATTNFUZZ_FIRST_32
#undef ATTNFUZZ_32
#undef ATTNFUZZ_16
#undef ATTNFUZZ_4

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
