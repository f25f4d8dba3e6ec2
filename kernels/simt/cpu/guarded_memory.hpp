#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>

#include "sanitizer.hpp"

namespace attnfuzz::simt::cpu {

/// Whole pages of memory, with a guard region on each side that faults when it is touched.
class GuardedMemory {
 public:
  explicit GuardedMemory(std::size_t bytes) : size_(whole_pages(bytes)) {
    void* mapping = mmap(nullptr, size_ + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    begin_ = static_cast<std::byte*>(mapping) + kGuardBytes;
    if (mprotect(begin_, size_, PROT_READ | PROT_WRITE) != 0) {
      unmap();
      throw std::bad_alloc();
    }
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { unmap(); }

  std::byte* begin() const { return begin_; }
  std::byte* end() const { return begin_ + size_; }
  std::size_t size() const { return size_; }

 private:
  /// A multiple of every usual page size.
  static constexpr std::size_t kGuardBytes = std::size_t{64} * 1024;

  static std::size_t whole_pages(std::size_t bytes) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    return (bytes + page - 1) / page * page;
  }

  void unmap() {
    // The next mapping at this address would inherit the poison.
    if (under_asan()) __asan_unpoison_memory_region(begin_, size_);
    munmap(begin_ - kGuardBytes, size_ + 2 * kGuardBytes);
  }

  std::size_t size_;
  std::byte* begin_ = nullptr;
};

}  // namespace attnfuzz::simt::cpu
