#include "harness/worker/huge_turn.hpp"

#include <unistd.h>

#include <fstream>

namespace attnfuzz {
namespace {

constexpr std::int64_t kHugeBytes = std::int64_t{1} << 28;
/// The harness holds four copies of K and V, and the oracle or a plain subject holds them in fp32 besides.
constexpr std::int64_t kHostCopies = 9;
constexpr std::int64_t kGpuCopies = 6;

std::int64_t cache_bytes_of(const Case& c) {
  std::int64_t most = 0;
  for (CallSizes& sizes : sizes_of(c)) {
    std::int64_t keys = 0;
    for (const CallSizes::Lengths& lengths : sizes.lengths) keys += lengths.kv.value_or(0);
    most = std::max(most, keys * sizes.quantities[Quantity::kv_heads] *
                              (sizes.quantities[Quantity::head_dim] + sizes.v_size) *
                              bytes_of(sizes.input_dtype.value_or(sizes.dtype.value_or(Dtype{}))));
  }
  return most;
}

/// This is the size of the memory, not its free part, so that the machine's load cannot change a verdict.
std::int64_t host_bytes() {
  const std::int64_t machine = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::int64_t container = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> container ? std::min(container / 2, machine) : machine;
}

}  // namespace

HugeTurn::HugeTurn(const Case& c) : bytes_(cache_bytes_of(c)) {
  static std::mutex one_at_a_time;
  if (bytes_ > kHugeBytes) lock_ = std::unique_lock(one_at_a_time);
}

bool HugeTurn::fits(const GpuInfo& gpu) const {
  if (bytes_ <= kHugeBytes) return true;
  return gpu.bytes > 0 ? bytes_ * kGpuCopies <= std::min(host_bytes(), gpu.bytes)
                       : bytes_ * kHostCopies <= host_bytes();
}

bool HugeTurn::leaves_much_behind() const { return bytes_ > 4 * kHugeBytes; }

}  // namespace attnfuzz
