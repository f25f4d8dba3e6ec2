#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>

#include "guarded_memory.hpp"

namespace attnfuzz::simt::cpu {

/// Memory filled with this byte reads as NaN in every float format, as -1, and as a pointer that faults.
inline constexpr int kPoison = 0xff;

/// A block's shared memory. A guard page follows it, after at most 15 bytes that keep its start aligned.
class SharedMemory {
 public:
  void resize(std::size_t bytes) {
    const std::size_t padded = (bytes + 15) / 16 * 16;
    if (!memory_ || memory_->size() < padded) memory_.emplace(padded + 1);
    begin_ = memory_->end() - padded;
    size_ = bytes;
    if (under_asan()) {
      __asan_poison_memory_region(memory_->begin(), memory_->size());
      __asan_unpoison_memory_region(begin_, size_);
    }
  }

  void start_block() { fresh_ = true; }

  /// The memory is poisoned on first use, so that a block that exits early does not pay for it.
  void* use() {
    if (fresh_) std::memset(begin_, kPoison, size_);
    fresh_ = false;
    return begin_;
  }

  bool holds_16_bytes_at(const void* address) const {
    const std::uintptr_t offset = offset_of(address);
    return offset < size_ && size_ - offset >= 16;
  }

  /// The rotation moves the low four bits to the top, so a misaligned offset fails the same comparison.
  bool holds_16_aligned_bytes_at(const void* address) const {
    return std::rotr(offset_of(address), 4) < size_ / 16;
  }

 private:
  std::uintptr_t offset_of(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(begin_);
  }

  std::optional<GuardedMemory> memory_;
  std::byte* begin_ = nullptr;
  std::size_t size_ = 0;
  bool fresh_ = true;
};

}  // namespace attnfuzz::simt::cpu
