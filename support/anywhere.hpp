#pragma once

/// Precedes a function that the GPU oracle calls too. One that is constexpr needs no mark.
#ifdef __CUDACC__
#define ATTNFUZZ_ANYWHERE __host__ __device__ inline
#define ATTNFUZZ_UNROLL _Pragma("unroll")
#else
#define ATTNFUZZ_ANYWHERE inline
#define ATTNFUZZ_UNROLL _Pragma("GCC unroll 16")
#endif
