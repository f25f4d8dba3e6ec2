#include "harness/memory/buffer.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

/// Returns the chunks of [0, size) that the shifted extents or the two ends touch, sorted and merged.
std::vector<Extent> chunks_touched(std::vector<Extent> extents, std::int64_t shift, std::int64_t size) {
  for (Extent& extent : extents) extent = {extent.begin + shift, extent.end + shift};
  extents.push_back({0, kChunkBytes});
  extents.push_back({size - kChunkBytes, size});
  std::sort(extents.begin(), extents.end(), [](Extent a, Extent b) { return a.begin < b.begin; });
  std::vector<Extent> chunks;
  for (const Extent& extent : extents) {
    const Extent chunk{extent.begin / kChunkBytes * kChunkBytes,
                       std::min(round_up(extent.end, kChunkBytes), size)};
    if (chunks.empty() || chunk.begin > chunks.back().end) chunks.push_back(chunk);
    chunks.back().end = std::max(chunks.back().end, chunk.end);
  }
  return chunks;
}

}  // namespace

std::byte* Arena::reserve(std::string_view name, std::int64_t bytes, Guard guard) {
  Slot& slot = slots_[name];
  if (bytes > slot.bytes || !slot.region) {
    slot = {};
    const std::int64_t capacity =
        round_up(bytes > kDenseBytes ? bytes : static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(bytes)),
                 kGranule);
    const Extent all{0, capacity};
    slot = {device_.map(capacity, {&all, 1}), capacity};
  }
  return slot.region->data() + (guard == Guard::after ? slot.bytes - bytes : 0);
}

Buffer::Buffer(Arena& arena, const BufferShape& shape) : lead_(shape.guard == Guard::after ? kMargin : 0) {
  const std::int64_t size = round_up(shape.bytes, shape.alignment) + kMargin;
  if (shape.bytes <= kDenseBytes) {
    const std::int64_t pitch = round_up(size, alignof(std::max_align_t));
    live_ = {{0, size}};
    dense_images_ = std::make_unique_for_overwrite<std::byte[]>(2 * pitch);
    before_ = dense_images_.get();
    after_ = before_ + pitch;
    device_ = arena.reserve(shape.name, size, shape.guard);
    return;
  }
  const std::int64_t mapped = round_up(size, kGranule);
  const std::int64_t start = shape.guard == Guard::after ? mapped - size : 0;
  live_ = chunks_touched(shape.used, lead_, size);
  sparse_images_ = open_cpu()->map(2 * mapped, {});
  before_ = sparse_images_->data();
  after_ = before_ + mapped;
  std::vector<Extent> in_region = live_;
  for (Extent& extent : in_region) extent = {extent.begin + start, extent.end + start};
  sparse_region_ = arena.device().map(mapped, in_region);
  device_ = sparse_region_->data() + start;
}

void Buffer::fill(std::span<const std::byte> element) {
  for (const Extent& extent : live_) {
    std::byte* start = before_ + extent.begin;
    std::memcpy(start, element.data(), element.size());
    for (std::size_t done = element.size(); done < extent.size(); done *= 2) {
      std::memcpy(start + done, start, std::min(done, extent.size() - done));
    }
  }
}

void Buffer::add_copies(std::byte* host, std::vector<Copy>& copies) const {
  for (const Extent& extent : live_)
    copies.push_back({device_ + extent.begin, host + extent.begin, extent.size()});
}

std::optional<std::int64_t> Buffer::first_change() const {
  for (const Extent& extent : live_) {
    if (std::memcmp(before_ + extent.begin, after_ + extent.begin, extent.size()) == 0) continue;
    return std::mismatch(before_ + extent.begin, before_ + extent.end, after_ + extent.begin).first -
           before();
  }
  return std::nullopt;
}

}  // namespace attnfuzz
