#include <algorithm>
#include <cstring>

#include "harness/memory/tensor_memory.hpp"

namespace attnfuzz {
namespace {

class HostMemory final : public TensorMemory {
 public:
  std::shared_ptr<std::byte[]> allocate(std::size_t bytes) override {
    return std::make_unique_for_overwrite<std::byte[]>(bytes);
  }

  void fill(std::span<std::byte> target, ElementBits element) override {
    std::memcpy(target.data(), &element.bits, element.bytes);
    for (std::size_t done = element.bytes; done < target.size(); done *= 2)
      std::memcpy(&target[done], target.data(), std::min(done, target.size() - done));
  }

  void copy_rows(const RowCopy& copy) override {
    for (const RowCopy::Token& token : copy.tokens) {
      for (int head = 0; head < copy.heads; ++head) {
        for (int group = 0; group < copy.groups; ++group) {
          const std::int64_t to = token.to + head * copy.to.head + group * copy.to.group;
          const std::int64_t from = token.from + head * copy.from.head + group * copy.from.group;
          copy_columns(copy.target + to * copy.element, copy.to.column,
                       copy.source.data() + from * copy.element, copy.from.column, copy.group_columns,
                       copy.element);
        }
      }
    }
  }

  std::optional<std::size_t> first_difference(const std::byte* a, const std::byte* b,
                                              std::size_t bytes) override {
    if (std::memcmp(a, b, bytes) == 0) return std::nullopt;
    return std::mismatch(a, a + bytes, b).first - a;
  }

  std::optional<std::size_t> find(std::span<const std::byte> elements, ElementBits element) override {
    const auto lowest = static_cast<std::byte>(element.bits);
    for (std::size_t at = 0; at < elements.size(); at += element.bytes) {
      if (elements[at] == lowest && std::memcmp(&element.bits, &elements[at], element.bytes) == 0)
        return at / element.bytes;
    }
    return std::nullopt;
  }
};

}  // namespace

void copy_columns(std::byte* target, std::int64_t target_stride, const std::byte* source,
                  std::int64_t source_stride, std::int64_t columns, int element) {
  if (target_stride == 1 && source_stride == 1) {
    std::memcpy(target, source, columns * element);
    return;
  }
  for (std::int64_t c = 0; c < columns; ++c) {
    std::memcpy(target + c * target_stride * element, source + c * source_stride * element, element);
  }
}

TensorMemory& host_memory() {
  static HostMemory memory;
  return memory;
}

}  // namespace attnfuzz
