// The memory in which the harness builds and checks its copies of tensors, and the bulk operations on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace attnfuzz {

/// From this size on, a tensor is quicker to handle on the GPU than to copy to the host and back.
inline constexpr std::int64_t kLargeBytes = std::int64_t{8} << 20;

/// The bytes of one element, in the low `bytes` of a little-endian word.
struct ElementBits {
  std::uint32_t bits = 0;
  int bytes = 1;
};

/// Copies all heads and columns of some tokens. Offsets and strides count elements.
struct RowCopy {
  struct Strides {
    std::int64_t head = 0;
    std::int64_t column = 1;
    std::int64_t group = 0;  ///< The distance between two groups of columns.
  };
  /// The offsets of a token's first element.
  struct Token {
    std::int64_t to = 0;
    std::int64_t from = 0;
  };

  std::byte* target = nullptr;
  Strides to;
  std::span<const std::byte> source;
  Strides from;
  std::span<const Token> tokens;
  int heads = 0;
  int groups = 1;
  int group_columns = 0;
  int element = 0;
};

/// The host can read and write any such memory. Each operation has finished when it returns.
class TensorMemory {
 public:
  virtual ~TensorMemory() = default;

  /// The contents are undefined. Returns null if the GPU has no room.
  virtual std::shared_ptr<std::byte[]> allocate(std::size_t bytes) = 0;

  virtual void fill(std::span<std::byte> target, ElementBits element) = 0;
  /// The source may lie in any memory.
  virtual void copy_rows(const RowCopy& copy) = 0;
  /// The offset of the first byte in which the two differ.
  virtual std::optional<std::size_t> first_difference(const std::byte* a, const std::byte* b,
                                                      std::size_t bytes) = 0;
  /// The index of the first element with these bits.
  virtual std::optional<std::size_t> find(std::span<const std::byte> elements, ElementBits element) = 0;
};

/// Copies on the host. Strides count elements of `element` bytes.
void copy_columns(std::byte* target, std::int64_t target_stride, const std::byte* source,
                  std::int64_t source_stride, std::int64_t columns, int element);

TensorMemory& host_memory();

/// Memory on the current GPU, whose pages move to the host only if the host touches them. Returns null if the
/// GPU cannot do that, or cannot run this build's kernels.
TensorMemory* gpu_memory();

}  // namespace attnfuzz
