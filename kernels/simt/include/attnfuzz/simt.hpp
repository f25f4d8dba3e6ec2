// The primitives through which a kernel reaches the hardware. nvcc turns them into PTX for sm_80 and later;
// any other compiler gets the CPU back end, and links attnfuzz::simt_cpu. docs/cpu-back-end.md describes
// each.
//
// Wrap whatever both compilers build, and is not local to its file, in `inline namespace SIMT_BACK_END`.
// Otherwise the linker may keep one build of it and run that for both.
#pragma once

#ifdef __CUDACC__
#include "simt/cuda.hpp"
#else
#include "simt/cpu.hpp"
#endif
