#include "harness/worker/huge_turn.hpp"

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

/// /proc/meminfo describes the whole machine, so a container's own limit counts too.
std::int64_t available_bytes() {
  std::ifstream machine("/proc/meminfo");
  std::string word;
  while (machine >> word && word != "MemAvailable:") word.clear();
  std::int64_t kibibytes = 0;
  machine >> kibibytes;
  std::int64_t limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(limit / 2, kibibytes * 1024)
                                                             : kibibytes * 1024;
}

}  // namespace

HugeTurn::HugeTurn(const Case& c) : bytes_(cache_bytes_of(c)) {
  static std::mutex one_at_a_time;
  if (bytes_ > kHugeBytes) lock_ = std::unique_lock(one_at_a_time);
}

bool HugeTurn::fits(const GpuInfo& gpu) const {
  if (bytes_ <= kHugeBytes) return true;
  return gpu.bytes > 0 ? bytes_ * kGpuCopies <= std::min(available_bytes(), gpu.bytes)
                       : bytes_ * kHostCopies <= available_bytes();
}

bool HugeTurn::leaves_much_behind() const { return bytes_ > 4 * kHugeBytes; }

}  // namespace attnfuzz
