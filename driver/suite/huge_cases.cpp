#include "driver/suite/huge_cases.hpp"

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

Outcome HugeCases::run(Worker& worker, const Case& c) {
  const std::int64_t bytes = cache_bytes_of(c);
  if (bytes <= kHugeBytes) return worker.run(c);
  const std::scoped_lock lock(mutex_);
  const Subject& subject = worker.subject();
  const bool on_gpu = subject.device == DeviceKind::cuda;
  if (bytes * (on_gpu ? kGpuCopies : kHostCopies) >
      std::min(available_bytes(), on_gpu ? subject.gpu.bytes : INT64_MAX))
    return {.skipped = true};
  Outcome outcome = worker.run(c);
  // A worker keeps its largest buffers for later cases.
  if (bytes > 4 * kHugeBytes) worker.stop();
  return outcome;
}

}  // namespace attnfuzz
