// What both back ends of simt.hpp have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace attnfuzz::simt {

inline constexpr int kWarpSize = 32;

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

/// The widest load or store that one thread can make.
struct alignas(16) Bytes16 {
  std::uint32_t words[4];
};

/// A hint to the L2 cache. Data marked `none` is read only once, and is evicted first.
enum class Reuse { likely, none };

struct Dim3 {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

struct Launch {
  Dim3 grid;
  int threads = kWarpSize;  ///< Per block, along one axis.
  std::size_t shared_bytes = 0;
  void* stream = nullptr;  ///< A cudaStream_t.
  /// Lets the kernel start before the previous one in the stream ends, if the GPU supports that. Its threads
  /// must call `wait_for_previous_kernel` before they touch the previous kernel's data, and before they exit.
  bool starts_early = false;
};

struct LaunchResult {
  std::string error;  ///< Empty if the kernel was launched.

  bool ok() const { return error.empty(); }
};

/// The largest grid of every GPU since sm_30.
inline constexpr Dim3 kGpuGridLimit{0x7fffffff, 0xffff, 0xffff};

constexpr bool fits(const Dim3& grid, const Dim3& limit) {
  return grid.x >= 1 && grid.x <= limit.x && grid.y >= 1 && grid.y <= limit.y && grid.z >= 1 &&
         grid.z <= limit.z;
}

}  // namespace attnfuzz::simt
