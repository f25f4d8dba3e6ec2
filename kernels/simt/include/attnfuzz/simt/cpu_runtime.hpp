// The compiled part of the CPU back end. Kernels use simt.hpp; a harness needs only `cpu::settings`.
#pragma once

#include <source_location>

#include "types.hpp"

namespace attnfuzz::simt::cpu {

struct Settings {
  /// The order in which blocks, warps and lanes run depends only on this seed and the block's index.
  std::uint64_t seed = 0;
  Dim3 grid_limit = kGpuGridLimit;
  std::size_t shared_bytes_limit = std::size_t{227} * 1024;  ///< The default is an H100's limit.
};

/// Returns the settings for the calling thread's launches. They may be changed between launches.
Settings& settings();

namespace runtime {

using Site = std::source_location;

LaunchResult launch(const Launch& shape, void (*kernel)(const void*), const void* closure);

struct Machine;

/// Returns the calling thread's emulator, inside a kernel. In a shared library the lookup costs as much as a
/// fiber switch, so it is marked const to let the compiler do it once for a whole kernel.
[[gnu::const]] Machine& machine();

int thread_index(Machine& here = machine());
const Launch& shape(Machine& here = machine());
const Dim3& block_index(Machine& here = machine());
void* shared_memory(Machine& here = machine());

void sync_block(Site site, Machine& here = machine());
void sync_warp(Site site, Machine& here = machine());
void shuffle(void* result, const void* value, int bytes, int lane, Site site, Machine& here = machine());
void load_matrices(std::uint32_t* fragments, const void* const* rows, int count, bool transposed, Site site,
                   Machine& here = machine());
void mma(float* c, const std::uint32_t* a, const std::uint32_t* b, int m, int n, bool bf16, Site site,
         Machine& here = machine());
void mma_from_shared(float* c, const void* const* rows, int steps, int m, int n, bool bf16, Site site,
                     Machine& here = machine());

void copy_async(void* shared_target, std::uint64_t low, std::uint64_t high, Machine& here = machine());
void commit_copies(Machine& here = machine());
void wait_copies(int pending_groups, Machine& here = machine());

[[noreturn]] void fail_misaligned(const void* address, std::size_t alignment);

}  // namespace runtime
}  // namespace attnfuzz::simt::cpu
