// Hopper's barriers and bulk copies, as PTX.
#pragma once

#include <cuda.h>

#include "../src/common.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

using simt::detail::shared_address;

/// An mbarrier. A phase completes when all its arrivals, and all the bytes that they announced, have come in.
class Barrier {
 public:
  SIMT_DEVICE void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address()), "r"(count) : "memory");
  }

  SIMT_DEVICE void arrive() { arrive_if(true); }

  /// Arrives under a predicate, which avoids a branch.
  SIMT_DEVICE void arrive_if(bool wanted) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
                 :
                 : "r"(address()), "r"(wanted ? 1 : 0)
                 : "memory");
  }

  SIMT_DEVICE void arrive_announcing(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  /// One arrival for the whole warp, which counts only once the warp's cp.async copies have landed. A thread
  /// that has waited for them must call publish_to_async_units() before wgmma reads them.
  SIMT_DEVICE void arrive_after_copies(int lane) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" : : "r"(address()) : "memory");
    simt::sync_warp();
    arrive_if(lane == 0);
  }

  /// Waits until `phase` completes. Only its parity is used, and phase -1 counts as already complete.
  SIMT_DEVICE void wait(unsigned phase) {
    asm volatile(
        "{\n.reg .pred ended;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n}"
        :
        : "r"(address()), "r"(phase & 1U)
        : "memory");
  }

  SIMT_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

/// True in one lane of a converged warp. Unlike a test of the lane's index, it lets the compiler keep a bulk
/// copy's operands in uniform registers.
SIMT_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

/// Synchronises a ring of buffers between producer warps and their consumers. Both sides count turns from 0.
/// kLanes lanes of each warp arrive: all 32 if they access the buffer themselves, or one if wgmma reads it.
template <int kSlots, int kLanes>
struct Ring {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  SIMT_DEVICE void set_up(int reading_warps, int writing_warps = 1) {
    for (Barrier& barrier : filled) barrier.expect_arrivals(kLanes * writing_warps);
    for (Barrier& barrier : emptied) barrier.expect_arrivals(kLanes * reading_warps);
  }

  SIMT_DEVICE void wait_for_room(unsigned turn) { emptied[turn % kSlots].wait(turn / kSlots - 1); }
  SIMT_DEVICE void wait_for_contents(unsigned turn) { filled[turn % kSlots].wait(turn / kSlots); }
  SIMT_DEVICE void give_back(unsigned turn) { emptied[turn % kSlots].arrive_if(kLanes > 1 || is_elected()); }
};

/// Makes the ordinary writes to shared memory that this thread made or waited for visible to wgmma and to
/// bulk copies.
SIMT_DEVICE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

/// Starts to copy 4 bytes with cp.async. Unless `read` is set, it reads nothing and writes zeros.
SIMT_DEVICE void copy_word(void* target, const void* source, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "r"(read ? 4 : 0));
}

/// Waits for the warp's cp.async copies, and makes their data visible to wgmma.
SIMT_DEVICE void finish_copies() {
  simt::commit_copies();
  simt::wait_copies();
  publish_to_async_units();
  simt::sync_warp();
}

/// Returns the L2 policy for copies. Data that is read only once should not push out other data.
SIMT_DEVICE std::uint64_t cache_policy(bool is_read_once) {
  std::uint64_t once;
  std::uint64_t usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(usual));
  return is_read_once ? once : usual;
}

struct BoxCorner {
  int column;
  int others[3];  ///< In the order of the map's axes.
};

/// Starts a bulk (TMA) copy of one box of a tensor map. Columns outside the tensor are filled with zeros.
SIMT_DEVICE void copy_box(void* target, const CUtensorMap& map, BoxCorner corner, std::uint64_t policy,
                          Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(shared_address(target)), "l"(&map), "r"(corner.column), "r"(corner.others[0]),
        "r"(corner.others[1]), "r"(corner.others[2]), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// The block's dynamic shared memory, aligned as the 128-byte swizzle needs.
template <class T>
SIMT_DEVICE T& aligned_shared() {
  static_assert(sizeof(T) <= 227 << 10, "the most that Hopper gives a block");
  extern __shared__ __align__(1024) unsigned char aligned_shared_memory[];
  return *reinterpret_cast<T*>(aligned_shared_memory);
}

/// The shuffle tells the compiler that the result is uniform across the warp.
SIMT_DEVICE int warp_index() { return simt::shuffle(simt::thread_index() / kWarpSize, 0); }

/// Stops the compiler from hoisting what depends on `value` out of a loop, where it would take up registers.
SIMT_DEVICE int unhoistable(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// A named barrier for `threads` threads. wait_at() blocks at it, and pass() arrives without blocking.
SIMT_DEVICE void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

SIMT_DEVICE void pass(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

/// These change a warpgroup's register allocation, so that the loaders can give registers to the others.
template <int kRegisters>
SIMT_DEVICE void shrink_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
SIMT_DEVICE void grow_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
