#pragma once

/// ATTNFUZZ_ANYWHERE marks a function that device code calls too. A constexpr function needs no mark.
#ifdef __CUDACC__
#define ATTNFUZZ_ANYWHERE __host__ __device__ inline
#define ATTNFUZZ_UNROLL _Pragma("unroll")
#else
#define ATTNFUZZ_ANYWHERE inline
#define ATTNFUZZ_UNROLL _Pragma("GCC unroll 16")
#endif
