#include "harness/memory/buffer.hpp"

#include <algorithm>
#include <bit>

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
  const bool is_dense = shape.bytes <= kDenseBytes;
  live_ = is_dense ? std::vector<Extent>{{0, size}} : chunks_touched(shape.used, lead_, size);
  make_images(size, shape);
  if (is_dense) {
    device_ = arena.reserve(shape.name, size, shape.guard);
    return;
  }
  const std::int64_t mapped = round_up(size, kGranule);
  const std::int64_t start = shape.guard == Guard::after ? mapped - size : 0;
  std::vector<Extent> in_region = live_;
  for (Extent& extent : in_region) extent = {extent.begin + start, extent.end + start};
  sparse_region_ = arena.device().map(mapped, in_region);
  device_ = sparse_region_->data() + start;
}

void Buffer::make_images(std::int64_t size, const BufferShape& shape) {
  const std::int64_t pitch = round_up(size, kMargin);
  TensorMemory* gpu =
      shape.may_stay_on_gpu && size >= kLargeBytes && live_.size() == 1 ? gpu_memory() : nullptr;
  if (gpu != nullptr) dense_images_ = gpu->allocate(2 * pitch);
  if (dense_images_) {
    memory_ = gpu;
  } else if (shape.bytes <= kDenseBytes) {
    dense_images_ = memory_->allocate(2 * pitch);
  } else {
    std::vector<Extent> in_both = live_;
    for (const Extent& extent : live_) in_both.push_back({extent.begin + pitch, extent.end + pitch});
    sparse_images_ = open_cpu()->map(round_up(2 * pitch, kGranule), in_both);
  }
  before_ = dense_images_ ? dense_images_.get() : sparse_images_->data();
  after_ = before_ + pitch;
}

void Buffer::fill(ElementBits element) {
  for (const Extent& extent : live_) memory_->fill({before_ + extent.begin, extent.size()}, element);
}

void Buffer::add_copies(std::byte* image, std::vector<Copy>& copies) const {
  for (const Extent& extent : live_)
    copies.push_back({device_ + extent.begin, image + extent.begin, extent.size(), is_on_gpu()});
}

std::optional<std::int64_t> Buffer::first_change() const {
  for (const Extent& extent : live_) {
    if (const auto at =
            memory_->first_difference(before_ + extent.begin, after_ + extent.begin, extent.size()))
      return extent.begin + static_cast<std::int64_t>(*at) - lead_;
  }
  return std::nullopt;
}

}  // namespace attnfuzz
