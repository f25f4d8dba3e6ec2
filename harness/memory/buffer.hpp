// A buffer in device memory, with what it held before a call and what it holds after.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "harness/device/device.hpp"
#include "harness/memory/tensor_memory.hpp"

namespace attnfuzz {

/// The side of a buffer without unmapped memory has this many bytes of filler, which reveal stray writes.
inline constexpr std::int64_t kMargin = 256;

/// Keeps a region for each buffer's name from case to case, because mapping takes longer than a small case.
class Arena {
 public:
  explicit Arena(Device& device) : device_(device) {}
  Device& device() const { return device_; }

  /// Returns memory that touches unmapped addresses on the guarded side. It ends the name's previous use.
  std::byte* reserve(std::string_view name, std::int64_t bytes, Guard guard);

 private:
  struct Slot {
    std::unique_ptr<Region> region;
    std::int64_t bytes = 0;
  };
  Device& device_;
  std::map<std::string_view, Slot> slots_;
};

struct BufferShape {
  std::string_view name;  ///< This must outlive the arena.
  std::int64_t bytes = 0;
  int alignment = 16;
  Guard guard = Guard::after;
  /// For a buffer beyond kDenseBytes: the bytes that hold elements in use, in any order.
  std::vector<Extent> used;
  /// If set, a large buffer without gaps keeps before() and after() on the GPU.
  bool may_stay_on_gpu = false;
};

/// Offsets count from the buffer's start, and are negative in a margin before it.
class Buffer {
 public:
  Buffer(Arena& arena, const BufferShape& shape);

  std::byte* device() const { return device_ + lead_; }
  std::byte* before() const { return before_ + lead_; }
  std::byte* after() const { return after_ + lead_; }

  /// The memory that holds before() and after().
  TensorMemory& memory() const { return *memory_; }
  bool is_on_gpu() const { return memory_ != &host_memory(); }

  /// Repeats one element over before(), margins included.
  void fill(ElementBits element);

  void add_uploads(std::vector<Copy>& copies) const { add_copies(before_, copies); }
  void add_downloads(std::vector<Copy>& copies) const { add_copies(after_, copies); }

  /// The first byte at which after() differs from before().
  std::optional<std::int64_t> first_change() const;

 private:
  void make_images(std::int64_t size, const BufferShape& shape);
  void add_copies(std::byte* image, std::vector<Copy>& copies) const;

  std::int64_t lead_;
  std::vector<Extent> live_;
  TensorMemory* memory_ = &host_memory();
  std::shared_ptr<std::byte[]> dense_images_;
  std::unique_ptr<Region> sparse_images_;
  std::unique_ptr<Region> sparse_region_;
  std::byte* before_ = nullptr;
  std::byte* after_ = nullptr;
  std::byte* device_ = nullptr;
};

}  // namespace attnfuzz
