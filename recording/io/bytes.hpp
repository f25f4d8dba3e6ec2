// Blocks of bytes that may be larger than memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace attnfuzz::recording {

/// A view of bytes. Copies of it share the bytes and keep them alive.
struct Bytes {
  std::shared_ptr<const std::byte> start;
  std::int64_t size = 0;

  const std::byte* data() const { return start.get(); }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(data()), static_cast<std::size_t>(size)};
  }
  /// The caller must have checked that the range lies within these bytes.
  Bytes part(std::int64_t offset, std::int64_t count) const { return {{start, data() + offset}, count}; }
  Bytes from(std::int64_t offset) const { return part(offset, size - offset); }
};

/// Maps the file read-only. An Error from this gives the cause, but not the path.
Bytes map_file(const std::filesystem::path& path);

Bytes copy_of(std::string_view text);

/// A writable buffer that starts as zeros. A large one is backed by an unlinked file in TMPDIR, or else in
/// /var/tmp, so that it need not fit in memory.
class Scratch {
 public:
  static constexpr std::int64_t kMostBytes = std::int64_t{1} << 38;

  explicit Scratch(std::int64_t size);

  std::byte* data() const { return start_.get(); }
  Bytes bytes() const { return {start_, size_}; }

 private:
  std::shared_ptr<std::byte> start_;
  std::int64_t size_;
};

/// Reads an unsigned integer of `count` bytes, at most 8.
inline std::uint64_t read_unsigned(const std::byte* source, int count, bool big_endian = false) {
  std::uint64_t value = 0;
  for (int i = 0; i < count; ++i)
    value = value << 8U | std::to_integer<std::uint64_t>(source[big_endian ? i : count - 1 - i]);
  return value;
}

}  // namespace attnfuzz::recording
