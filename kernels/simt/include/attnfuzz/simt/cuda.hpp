// The primitives of simt.hpp as PTX.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "types.hpp"

#define SIMT_BACK_END on_cuda
#define SIMT_KERNEL(max_threads, min_blocks) __global__ __launch_bounds__(max_threads, min_blocks)
#define SIMT_CONSTANT(Type) const __grid_constant__ Type
#define SIMT_DEVICE __device__ __forceinline__
#define SIMT_HOST_DEVICE __host__ __device__ __forceinline__
#define SIMT_UNROLL _Pragma("unroll")
#define SIMT_KEEP_LOOP _Pragma("unroll 1")
#define SIMT_STAGE SIMT_DEVICE

// NOLINTNEXTLINE(modernize-concat-nested-namespaces): device code may be compiled as C++17.
namespace attnfuzz::simt {
inline namespace on_cuda {

// Launching

inline Dim3 grid_limit() { return kGpuGridLimit; }

inline std::size_t shared_bytes_limit() {
  int device = 0;
  int bytes = 0;
  if (cudaGetDevice(&device) == cudaSuccess)
    cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  return bytes;
}

namespace detail {

/// Code compiled for an architecture before sm_90 lacks griddepcontrol.wait, even when it runs on a later
/// GPU. Graphs can capture an early start only in CUDA 12.3 and later.
template <class Kernel>
bool can_start_early(Kernel kernel) {
  cudaFuncAttributes attributes{};
  return CUDART_VERSION >= 12030 && cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess &&
         attributes.ptxVersion >= 90;
}

}  // namespace detail

template <class... Parameters, class... Values>
[[nodiscard]] LaunchResult launch(void (*kernel)(Parameters...), const Launch& shape,
                                  const Values&... values) {
  if (!fits(shape.grid, grid_limit())) return {"the grid is empty or past the device's limit"};
  cudaError_t error = cudaSuccess;
  // A block gets more shared memory than this only if its kernel opts in.
  constexpr std::size_t kDefaultSharedBytes = std::size_t{48} * 1024;
  if (shape.shared_bytes > kDefaultSharedBytes) {
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(shape.shared_bytes));
  }
  if (error == cudaSuccess) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(shape.grid.x, shape.grid.y, shape.grid.z);
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = static_cast<cudaStream_t>(shape.stream);
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &early;
    config.numAttrs = shape.starts_early && detail::can_start_early(kernel) ? 1 : 0;
    error = cudaLaunchKernelEx(&config, kernel, values...);
  }
  return {error == cudaSuccess ? "" : cudaGetErrorString(error)};
}

SIMT_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

SIMT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Indices, shared memory and barriers

SIMT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
SIMT_DEVICE int block_size() { return static_cast<int>(blockDim.x); }
SIMT_DEVICE Dim3 block_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
SIMT_DEVICE Dim3 grid_size() { return {gridDim.x, gridDim.y, gridDim.z}; }

template <class T>
SIMT_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) Bytes16 block_shared_memory[];
  return reinterpret_cast<T*>(block_shared_memory);
}

SIMT_DEVICE void sync_block() { __syncthreads(); }
SIMT_DEVICE void sync_warp() { __syncwarp(); }

namespace detail {

SIMT_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T, class Function>
SIMT_DEVICE T map_words(T value, Function function) {
  static_assert(sizeof(T) % 4 == 0 && std::is_trivially_copyable_v<T>);
  std::uint32_t words[sizeof(T) / 4];
  memcpy(words, static_cast<const void*>(&value), sizeof value);
  SIMT_UNROLL
  for (std::uint32_t& word : words) word = function(word);
  memcpy(static_cast<void*>(&value), words, sizeof value);
  return value;
}

}  // namespace detail

// Warp operations

template <class T>
SIMT_DEVICE T shuffle(const T& value, int lane) {
  return detail::map_words(value, [=](std::uint32_t word) { return __shfl_sync(~0U, word, lane); });
}

template <class T>
SIMT_DEVICE T shuffle_xor(const T& value, int mask) {
  return detail::map_words(value, [=](std::uint32_t word) { return __shfl_xor_sync(~0U, word, mask); });
}

template <int kCount, class RowOf>
SIMT_DEVICE void load_matrices(std::uint32_t (&fragments)[kCount][4], RowOf row_of) {
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    std::uint32_t(&f)[4] = fragments[i];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(detail::shared_address(row_of(i)))
                 : "memory");
  }
}

template <int kCount, class RowOf>
SIMT_DEVICE void load_matrices_transposed(std::uint32_t (&fragments)[kCount][4], RowOf row_of) {
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    std::uint32_t(&f)[4] = fragments[i];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(detail::shared_address(row_of(i)))
                 : "memory");
  }
}

namespace detail {

template <class T>
SIMT_DEVICE void mma_step(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  if constexpr (std::is_same_v<T, Half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace detail

template <class T, int kM, int kN, int kGroups, int kWords>
SIMT_DEVICE void mma(float (&c)[kM][kN][4], const std::uint32_t (&a)[kM][4],
                     const std::uint32_t (&b)[kGroups][kWords]) {
  static_assert(kWords % 2 == 0 && kGroups * kWords == 2 * kN);
  SIMT_UNROLL
  for (int n = 0; n < kN; ++n) {
    const std::uint32_t* words = &b[2 * n / kWords][2 * n % kWords];
    SIMT_UNROLL
    for (int m = 0; m < kM; ++m) detail::mma_step<T>(c[m][n], a[m], words[0], words[1]);
  }
}

template <class T, int kSteps, int kM, int kN, class RowOfA, class RowOfB>
SIMT_DEVICE void mma_from_shared(float (&c)[kM][kN][4], RowOfA a_row_of, RowOfB b_row_of) {
  SIMT_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    std::uint32_t a[kM][4];
    std::uint32_t b[kN / 2][4];
    load_matrices(a, [&](int m) { return a_row_of(step, m); });
    load_matrices(b, [&](int n) { return b_row_of(step, n); });
    mma<T>(c, a, b);
  }
}

// Moving data

template <class Vector>
SIMT_DEVICE Vector load_vector(const void* source) {
  return *static_cast<const Vector*>(source);
}

template <class Vector>
SIMT_DEVICE Vector load_with_neighbours(const void* source) {
  Bytes16 bytes;
  static_assert(sizeof(Vector) == sizeof bytes);
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bytes.words[0]), "=r"(bytes.words[1]), "=r"(bytes.words[2]), "=r"(bytes.words[3])
               : "l"(source));
  Vector value;
  memcpy(&value, &bytes, sizeof value);
  return value;
}

template <class Vector>
SIMT_DEVICE void store_vector(void* target, const Vector& value) {
  *static_cast<Vector*>(target) = value;
}

SIMT_DEVICE void prefetch(const void* source) { asm volatile("prefetch.global.L2 [%0];" : : "l"(source)); }

SIMT_DEVICE void atomic_add(float* target, const float (&terms)[4]) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(target), "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
               : "memory");
#else
  SIMT_UNROLL
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, terms[i]);
#endif
}

template <Reuse kReuse = Reuse::likely>
SIMT_DEVICE void copy_async(void* shared_target, const void* global_source, bool read = true) {
  const std::uint32_t target = detail::shared_address(shared_target);
  if constexpr (kReuse == Reuse::likely) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(global_source), "r"(read ? 16 : 0));
  } else {
    std::uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                 :
                 : "r"(target), "l"(global_source), "r"(read ? 16 : 0), "l"(policy));
  }
}

SIMT_DEVICE void copy_async_if(bool enabled, void* shared_target, const void* global_source, bool read) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;}"
      :
      : "r"(detail::shared_address(shared_target)), "l"(global_source), "r"(read ? 16 : 0),
        "r"(enabled ? 1 : 0));
}

SIMT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int kPendingGroups = 0>
SIMT_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPendingGroups) : "memory");
}

// Arithmetic

SIMT_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

SIMT_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }
SIMT_DEVICE float larger(float a, float b) { return fmaxf(a, b); }
SIMT_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

SIMT_DEVICE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

SIMT_DEVICE float to_float(BFloat16 value) { return __uint_as_float(std::uint32_t{value.bits} << 16U); }

template <class T>
SIMT_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
SIMT_DEVICE T from_float(float value) {
  return {static_cast<std::uint16_t>(pack<T>(value, 0))};
}

}  // namespace on_cuda
}  // namespace attnfuzz::simt
