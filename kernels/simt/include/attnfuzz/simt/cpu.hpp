// The primitives of simt.hpp on the CPU. Accesses to global memory are made here, in the kernel's own
// translation unit, so that its sanitizers see them.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "cpu_runtime.hpp"

#define SIMT_BACK_END on_cpu
// Write SIMT_KERNEL before a kernel's `void`, with the arguments of __launch_bounds__. The CPU mispredicts
// each return after a fiber switch, so a kernel runs faster with everything inlined, as on the GPU. Inlining
// doubles its compile time, and gains nothing under a sanitizer.
#if defined(ATTNFUZZ_SIMT_FLATTEN) && !defined(__SANITIZE_ADDRESS__) && !defined(__clang__)
#define SIMT_KERNEL(max_threads, min_blocks) __attribute__((flatten))
#else
#define SIMT_KERNEL(max_threads, min_blocks)
#endif
/// The type of a kernel's parameter that threads read in place instead of copying.
#define SIMT_CONSTANT(Type) const Type&
#define SIMT_DEVICE inline
#define SIMT_HOST_DEVICE inline
/// Precedes a loop that the GPU must unroll to keep its arrays in registers.
#define SIMT_UNROLL
/// Precedes a loop that must not be unrolled, because that would cost too much code or too many registers.
#define SIMT_KEEP_LOOP
/// Use this instead of SIMT_DEVICE for a large function with several callers. The CPU compiles it only once.
#define SIMT_STAGE __attribute__((noinline, flatten)) inline

namespace attnfuzz::simt::inline on_cpu {

namespace detail {

using cpu::runtime::Site;

inline void check_alignment(const void* address, std::size_t alignment) {
  if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0)
    cpu::runtime::fail_misaligned(address, alignment);
}

/// Drops the lowest `count` bits, rounding to nearest and ties to even.
constexpr std::uint32_t round_off(std::uint32_t bits, unsigned count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1U)) >> count;
}

}  // namespace detail

// Launching

inline Dim3 grid_limit() { return cpu::settings().grid_limit; }

/// The most shared memory that a block can have on the current device, or 0 if there is no device.
inline std::size_t shared_bytes_limit() { return cpu::settings().shared_bytes_limit; }

/// Runs the whole grid before it returns.
template <class... Parameters, class... Values>
[[nodiscard]] LaunchResult launch(void (*kernel)(Parameters...), const Launch& shape,
                                  const Values&... values) {
  const auto closure = [&] { kernel(values...); };
  using Closure = decltype(closure);
  return cpu::runtime::launch(
      shape, [](const void* erased) { (*static_cast<Closure*>(erased))(); }, &closure);
}

/// These serve `Launch::starts_early`. Kernels never overlap on the CPU, so a missing wait goes undetected.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

// Indices, shared memory and barriers

inline int thread_index() { return cpu::runtime::thread_index(); }
inline int block_size() { return cpu::runtime::shape().threads; }
inline Dim3 block_index() { return cpu::runtime::block_index(); }
inline Dim3 grid_size() { return cpu::runtime::shape().grid; }

/// Returns the block's shared memory, aligned to 16 and to any power of two up to 128 that divides its size.
template <class T>
T* shared_memory() {
  return static_cast<T*>(cpu::runtime::shared_memory());
}

/// Every thread of the block must reach the same call.
inline void sync_block(detail::Site site = detail::Site::current()) { cpu::runtime::sync_block(site); }

// Warp operations. All 32 lanes must reach the same call.

inline void sync_warp(detail::Site site = detail::Site::current()) { cpu::runtime::sync_warp(site); }

/// Returns the value that `lane` passed. On the CPU, a struct of several words costs no more than one word.
template <class T>
T shuffle(const T& value, int lane, detail::Site site = detail::Site::current()) {
  static_assert(sizeof(T) % 4 == 0 && std::is_trivially_copyable_v<T>);
  T result;
  cpu::runtime::shuffle(&result, &value, sizeof(T), lane, site);
  return result;
}

template <class T>
T shuffle_xor(const T& value, int mask, detail::Site site = detail::Site::current()) {
  return simt::shuffle(value, thread_index() ^ mask, site);
}

/// Runs one ldmatrix.x4 for each fragment i, with `row_of(i)` as this lane's address.
template <int kCount, class RowOf>
void load_matrices(std::uint32_t (&fragments)[kCount][4], RowOf row_of,
                   detail::Site site = detail::Site::current()) {
  const void* rows[kCount];
  for (int i = 0; i < kCount; ++i) rows[i] = row_of(i);
  cpu::runtime::load_matrices(fragments[0], rows, kCount, false, site);
}

template <int kCount, class RowOf>
void load_matrices_transposed(std::uint32_t (&fragments)[kCount][4], RowOf row_of,
                              detail::Site site = detail::Site::current()) {
  const void* rows[kCount];
  for (int i = 0; i < kCount; ++i) rows[i] = row_of(i);
  cpu::runtime::load_matrices(fragments[0], rows, kCount, true, site);
}

/// Runs one mma.m16n8k16 for each c[m][n], which adds the product of a[m] and the n-th pair of words in `b`.
template <class T, int kM, int kN, int kGroups, int kWords>
void mma(float (&c)[kM][kN][4], const std::uint32_t (&a)[kM][4], const std::uint32_t (&b)[kGroups][kWords],
         detail::Site site = detail::Site::current()) {
  static_assert(std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>);
  static_assert(kWords % 2 == 0 && kGroups * kWords == 2 * kN);
  cpu::runtime::mma(c[0][0], a[0], b[0], kM, kN, std::is_same_v<T, BFloat16>, site);
}

/// In each of kSteps steps, loads A from `a_row_of(step, m)` and B from `b_row_of(step, n)`, and runs `mma`.
/// On the CPU this is a single warp operation, where separate calls would need three for each step.
template <class T, int kSteps, int kM, int kN, class RowOfA, class RowOfB>
void mma_from_shared(float (&c)[kM][kN][4], RowOfA a_row_of, RowOfB b_row_of,
                     detail::Site site = detail::Site::current()) {
  static_assert((std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>) && kN % 2 == 0);
  const void* rows[kSteps * (kM + kN / 2)];
  const void** row = rows;
  for (int step = 0; step < kSteps; ++step) {
    for (int m = 0; m < kM; ++m) *row++ = a_row_of(step, m);
    for (int n = 0; n < kN / 2; ++n) *row++ = b_row_of(step, n);
  }
  cpu::runtime::mma_from_shared(c[0][0], rows, kSteps, kM, kN, std::is_same_v<T, BFloat16>, site);
}

// Moving data

/// Loads with one instruction, so the address must be a multiple of the vector's alignment.
template <class Vector>
Vector load_vector(const void* source) {
  detail::check_alignment(source, alignof(Vector));
  Vector value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

/// Loads 16 bytes of global memory. A GPU bypasses L1, and brings the whole 256 bytes around them into L2.
template <class Vector>
Vector load_with_neighbours(const void* source) {
  return load_vector<Vector>(source);
}

/// Starts to bring the 128-byte line of a global address into L2. It has no other effect, and cannot fault.
inline void prefetch(const void* /*source*/) {}

template <class Vector>
void store_vector(void* target, const Vector& value) {
  detail::check_alignment(target, alignof(Vector));
  std::memcpy(target, &value, sizeof value);
}

/// Adds to four floats in global memory, which are aligned to 16 bytes. Each addition is atomic, and on a GPU
/// it flushes subnormal numbers to zero.
inline void atomic_add(float* target, const float (&terms)[4]) {
  detail::check_alignment(target, 16);
  for (int i = 0; i < 4; ++i) target[i] += terms[i];
}

/// Starts a cp.async of 16 aligned bytes. If `read` is false, it writes zeros and does not touch the source.
template <Reuse kReuse = Reuse::likely>
void copy_async(void* shared_target, const void* global_source, bool read = true) {
  if (!read) return cpu::runtime::copy_async(shared_target, 0, 0);
  detail::check_alignment(global_source, 16);
  const auto half = [&](int offset) {
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, static_cast<const char*>(global_source) + offset, sizeof bytes);
    return bytes;
  };
  cpu::runtime::copy_async(shared_target, half(0), half(8));
}

/// The same, except that it does nothing unless `enabled`. A branch instead would stop the compiler from
/// overlapping the instructions before the copy with those after it.
inline void copy_async_if(bool enabled, void* shared_target, const void* global_source, bool read) {
  if (enabled) copy_async(shared_target, global_source, read);
}

/// Commits the copies that this thread has started since its last commit as one group.
inline void commit_copies() { cpu::runtime::commit_copies(); }

/// Waits for all of this thread's groups but the newest kPendingGroups.
template <int kPendingGroups = 0>
void wait_copies() {
  cpu::runtime::wait_copies(kPendingGroups);
}

// Arithmetic

/// ex2.approx.ftz: within 2 units in the last place, and 0 where the result would be subnormal.
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

/// rsqrtf, which is within 2 units in the last place.
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }

/// Works as fmaxf does, but avoids a library call on the CPU.
inline float larger(float a, float b) { return b > a || std::isnan(a) ? b : a; }

/// A product that nvcc does not fuse with a later sum.
inline float rounded_product(float a, float b) { return a * b; }

inline float to_float(Half value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = value.bits & 0x7fffU;
  if (magnitude < 0x0400U) {
    return std::bit_cast<float>(sign |
                                std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const std::uint32_t bias = magnitude < 0x7c00U ? 127 - 15 : 255 - 31;
  return std::bit_cast<float>(sign | ((magnitude << 13U) + (bias << 23U)));
}

inline float to_float(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value.bits} << 16U); }

/// Rounds to nearest, ties to even.
template <class T>
T from_float(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return {0x7fff};
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<std::uint16_t>(detail::round_off(bits, 16))};
  } else {
    static_assert(std::is_same_v<T, Half>);
    std::uint32_t rounded = 0x7c00U;
    if (std::fabs(value) < 0x1p-14F) {
      // The spacing of floats just above 1/2 equals that of fp16's subnormals, so this addition rounds.
      rounded = std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    } else if (std::fabs(value) < 0x1p16F) {
      rounded = detail::round_off(magnitude - ((127U - 15U) << 23U), 13);
    }
    return {static_cast<std::uint16_t>((bits >> 16U & 0x8000U) | rounded)};
  }
}

/// Rounds two values into one word.
template <class T>
std::uint32_t pack(float low, float high) {
  return from_float<T>(low).bits | std::uint32_t{from_float<T>(high).bits} << 16U;
}

}  // namespace attnfuzz::simt::inline on_cpu
