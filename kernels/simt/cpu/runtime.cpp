// Checks each primitive's operands, and passes it to the part of the emulator that performs it.
#include <algorithm>
#include <memory>

#include "attnfuzz/simt/cpu_runtime.hpp"
#include "copy_queue.hpp"
#include "scheduler.hpp"
#include "shared_memory.hpp"
#include "warp_operations.hpp"

namespace attnfuzz::simt::cpu {

/// The emulator's state. It is kept between launches, to reuse its stacks and buffers.
struct runtime::Machine {
  Launch shape;
  Scheduler scheduler;
  SharedMemory shared;
  Lanes lanes;  ///< All warps share these, since each runs alone from one block barrier to the next.
  CopyQueue copies[kMaxThreads];
  std::vector<std::uint32_t> fragments;  ///< The operands for one step of `mma_from_shared`.

  Operands& lane() { return lanes[scheduler.lane()]; }
  CopyQueue& queue() { return copies[scheduler.thread()]; }

  void check_shared(const void* address, const char* instruction) const {
    if (!shared.holds_16_aligned_bytes_at(address)) fail_in_shared(address, instruction);
  }

  [[noreturn, gnu::cold, gnu::noinline]] void fail_in_shared(const void* address,
                                                             const char* instruction) const {
    if (shared.holds_16_bytes_at(address)) fail_misaligned(address, 16);
    scheduler.fail(std::string(instruction) + " outside the block's " + std::to_string(shape.shared_bytes) +
                   " bytes of shared memory");
  }
};

namespace {

/// This is a raw pointer, because every use of a thread_local with a destructor checks for initialisation.
thread_local runtime::Machine* own_machine = nullptr;

[[gnu::noinline]] void load_and_multiply(runtime::Machine& here, int steps, int m, int n, bool bf16) {
  const int count = m + n / 2;
  here.fragments.resize(std::max(here.fragments.size(), std::size_t{4} * kWarpSize * count));
  Lanes loads;
  Lanes products;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    std::uint32_t* a = &here.fragments[std::size_t{4} * lane * count];
    loads[lane] = {a, here.lanes[lane].first};
    products[lane] = {here.lanes[lane].result, a, a + std::ptrdiff_t{4} * m};
  }
  for (int step = 0; step < steps; ++step) {
    load_lane_matrices(loads, count, false);
    multiply_lanes(products, m, n, bf16);
    for (Operands& lane : loads)
      lane.first = static_cast<const void*>(static_cast<const void* const*>(lane.first) + count);
  }
}

std::string text_of(const Dim3& size) {
  return std::to_string(size.x) + " x " + std::to_string(size.y) + " x " + std::to_string(size.z);
}

std::string reason_against(const Launch& shape, const Settings& limits) {
  if (!fits(shape.grid, limits.grid_limit)) {
    return "a grid of " + text_of(shape.grid) + " is empty or past the limit of " +
           text_of(limits.grid_limit);
  }
  if (shape.threads < 1 || shape.threads > kMaxThreads) {
    return "a block has 1 to 1024 threads, not " + std::to_string(shape.threads);
  }
  if (shape.shared_bytes > limits.shared_bytes_limit) {
    return std::to_string(shape.shared_bytes) + " bytes of shared memory are past the limit of " +
           std::to_string(limits.shared_bytes_limit);
  }
  return "";
}

}  // namespace

Settings& settings() {
  thread_local Settings current;
  return current;
}

namespace runtime {

LaunchResult launch(const Launch& shape, void (*kernel)(const void*), const void* closure) {
  if (std::string reason = reason_against(shape, settings()); !reason.empty()) return {std::move(reason)};
  try {
    thread_local const auto owner = std::make_unique<Machine>();
    own_machine = owner.get();
    owner->scheduler.reserve(shape.threads);
    owner->shared.resize(shape.shared_bytes);
  } catch (const std::bad_alloc&) {
    return {"out of memory"};
  }
  Machine& here = *own_machine;
  here.shape = shape;

  const Dim3& grid = shape.grid;
  const std::int64_t blocks = grid.x * grid.y * grid.z;
  const std::uint64_t seed = scramble(settings().seed);
  for (std::int64_t i = 0; i < blocks; ++i) {
    const std::int64_t block = seed % 2 == 0 ? i : blocks - 1 - i;
    here.shared.start_block();
    std::for_each_n(here.copies, shape.threads, [](CopyQueue& queue) { queue.clear(); });
    here.scheduler.run_block({block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y},
                             shape.threads, seed + block, kernel, closure);
  }
  return {};
}

Machine& machine() { return *own_machine; }

int thread_index(Machine& here) { return here.scheduler.thread(); }
const Launch& shape(Machine& here) { return here.shape; }
const Dim3& block_index(Machine& here) { return here.scheduler.block(); }
void* shared_memory(Machine& here) { return here.shared.use(); }

void sync_block(Site site, Machine& here) { here.scheduler.meet_block(site); }

void sync_warp(Site site, Machine& here) {
  here.scheduler.meet_warp(site, [] {});
}

void shuffle(void* result, const void* value, int bytes, int lane, Site site, Machine& here) {
  here.lane() = {result, value, nullptr, lane};
  here.scheduler.meet_warp(site, [&] { shuffle_lanes(here.lanes, bytes); });
}

void load_matrices(std::uint32_t* fragments, const void* const* rows, int count, bool transposed, Site site,
                   Machine& here) {
  for (int i = 0; i < count; ++i) here.check_shared(rows[i], "ldmatrix");
  here.lane().result = fragments;
  here.lane().first = static_cast<const void*>(rows);
  here.scheduler.meet_warp(site, [&] { load_lane_matrices(here.lanes, count, transposed); });
}

void mma(float* c, const std::uint32_t* a, const std::uint32_t* b, int m, int n, bool bf16, Site site,
         Machine& here) {
  here.lane() = {c, a, b};
  here.scheduler.meet_warp(site, [&] { multiply_lanes(here.lanes, m, n, bf16); });
}

void mma_from_shared(float* c, const void* const* rows, int steps, int m, int n, bool bf16, Site site,
                     Machine& here) {
  const int count = steps * (m + n / 2);
  for (int i = 0; i < count; ++i) here.check_shared(rows[i], "ldmatrix");
  here.lane().result = c;
  here.lane().first = static_cast<const void*>(rows);
  here.scheduler.meet_warp(site, [&] { load_and_multiply(here, steps, m, n, bf16); });
}

void copy_async(void* shared_target, std::uint64_t low, std::uint64_t high, Machine& here) {
  here.check_shared(shared_target, "cp.async");
  here.queue().start(shared_target, low, high);
}

void commit_copies(Machine& here) { here.queue().commit(); }
void wait_copies(int pending_groups, Machine& here) { here.queue().wait(pending_groups); }

void fail_misaligned(const void* address, std::size_t alignment) {
  const std::size_t excess = reinterpret_cast<std::uintptr_t>(address) % alignment;
  own_machine->scheduler.fail("misaligned address: " + std::to_string(excess) + " bytes past a multiple of " +
                              std::to_string(alignment));
}

}  // namespace runtime
}  // namespace attnfuzz::simt::cpu
