#include <fmt/core.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "harness/device/device.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

constexpr std::int64_t kFewestForHugePages = 4 * kGranule;

/// Linux backs a page with memory only when it is first written, so a sparse region needs nothing special.
class HostRegion final : public Region {
 public:
  HostRegion(std::int64_t bytes, std::span<const Extent> live) : reserved_(bytes + 2 * kGranule) {
    void* start = mmap(nullptr, reserved_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) refuse(bytes);
    start_ = static_cast<std::byte*>(start);
    if (mprotect(data(), bytes, PROT_READ | PROT_WRITE) != 0) {
      munmap(start_, reserved_);
      refuse(bytes);
    }
    // A huge page would make each chunk of a sparse buffer cost 2 MiB.
    madvise(data(), bytes, MADV_NOHUGEPAGE);
    for (const Extent& extent : live) {
      const std::int64_t first = round_up(extent.begin, kGranule);
      if (extent.size() >= kFewestForHugePages) madvise(data() + first, extent.end - first, MADV_HUGEPAGE);
    }
  }
  HostRegion(const HostRegion&) = delete;
  HostRegion& operator=(const HostRegion&) = delete;
  ~HostRegion() override { munmap(start_, reserved_); }

  std::byte* data() const override { return start_ + kGranule; }

 private:
  [[noreturn]] static void refuse(std::int64_t bytes) {
    throw Error(fmt::format("out of memory: cannot map {} MiB: {}", bytes >> 20, std::strerror(errno)));
  }

  std::size_t reserved_;
  std::byte* start_ = nullptr;
};

/// All work is finished when the subject returns, so streams have no effect and a replay is another call.
class CpuDevice final : public Device {
 public:
  std::string name() const override { return "CPU"; }

  std::unique_ptr<Region> map(std::int64_t bytes, std::span<const Extent> live) override {
    return std::make_unique<HostRegion>(bytes, live);
  }

  void* select(Launch /*launch*/) override { return nullptr; }

  void fill(std::byte* target, std::byte value, std::size_t bytes) override {
    std::memset(target, static_cast<int>(value), bytes);
  }

  void upload(std::span<const Copy> copies) override {
    for (const Copy& copy : copies) std::memcpy(copy.device, copy.host, copy.bytes);
  }

  void download(std::span<const Copy> copies) override {
    for (const Copy& copy : copies) std::memcpy(copy.host, copy.device, copy.bytes);
  }

  void capture(const std::function<void()>& enqueue) override { graph_ = enqueue; }
  void replay() override { graph_(); }

 private:
  std::function<void()> graph_;
};

}  // namespace

std::unique_ptr<Device> open_cpu() { return std::make_unique<CpuDevice>(); }

}  // namespace attnfuzz
