// The hardware primitives that the kernels use; see docs/internals/cpu-back-end.md. nvcc compiles them to PTX
// for sm_80 and later. Any other compiler gets the CPU back end, and must link attnfuzz::simt_cpu.
//
// Put code that both compilers build, unless it is local to its file, in `inline namespace SIMT_BACK_END`.
// Otherwise the linker may keep only one build of it, and use that for both back ends.
#pragma once

#ifdef __CUDACC__
#include "simt/cuda.hpp"
#else
#include "simt/cpu.hpp"
#endif
