#include "harness/memory/guarded_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace attnfuzz {
namespace {

/// Visits the first head of each token.
void visit_tokens(const RowMap& rows, Geometry geometry, const RowVisitor& visit) {
  geometry.sizes[Axis::head] = 1;
  if (rows) return rows(geometry, visit);
  for (Row row; row.token < geometry.sizes[Axis::token]; ++row.token) {
    row.offset = geometry.offset + row.token * geometry.strides[Axis::token];
    visit(row);
  }
}

/// Describes a copy between two buffers that are both laid out as `tensor` is.
RowCopy copy_of_rows(const PlacedTensor& tensor, std::int64_t columns) {
  const Geometry& shape = tensor.geometry;
  const RowCopy::Strides strides{shape.strides[Axis::head], shape.strides[Axis::column], shape.group_stride};
  const std::int64_t run = shape.group > 0 ? shape.group : std::max<std::int64_t>(columns, 1);
  return {.to = strides,
          .from = strides,
          .heads = static_cast<int>(shape.sizes[Axis::head]),
          .groups = static_cast<int>(columns / run),
          .group_columns = static_cast<int>(run),
          .element = tensor.element()};
}

ElementBits unwritten_mark(Dtype dtype) {
  const int bytes = bytes_of(dtype);
  return {format_of(dtype).unwritten & (~0U >> (32 - 8 * bytes)), bytes};
}

}  // namespace

std::optional<Dtype> format_in(AttnfuzzDtype passed) {
  for (const Dtype dtype : every<Dtype>()) {
    if (passed_as(dtype).code == passed.code && passed_as(dtype).bits == passed.bits) return dtype;
  }
  return std::nullopt;
}

float filler_value(Filler filler, Dtype dtype) {
  switch (filler) {
    case Filler::loud: return saturated(dtype, 1000);
    case Filler::nan: return std::numeric_limits<float>::quiet_NaN();
    case Filler::infinity: return std::numeric_limits<float>::infinity();
    case Filler::huge: break;
  }
  return static_cast<float>(largest_finite(dtype));
}

bool is_unwritten(Dtype dtype, const std::byte* element) {
  const std::uint32_t mark = format_of(dtype).unwritten;
  return std::memcmp(&mark, element, bytes_of(dtype)) == 0;
}

std::optional<std::int64_t> first_unwritten(const DenseTensor& output) {
  return output.memory().find(output.bytes(), unwritten_mark(output.dtype()));
}

void PlacedTensor::fill(float value) const {
  std::array<std::byte, 4> bytes{};
  if (const auto format = format_in(dtype)) {
    store(*format, value, bytes.data());
  } else {
    std::fill_n(bytes.begin(), element(), static_cast<std::byte>(static_cast<int>(value)));
  }
  buffer->fill({std::bit_cast<std::uint32_t>(bytes), element()});
}

void PlacedTensor::fill_unwritten() const { buffer->fill(unwritten_mark(*format_in(dtype))); }

void PlacedTensor::write(const DenseTensor& values, const RowMap& rows) const {
  std::vector<RowCopy::Token> tokens;
  visit_tokens(rows, geometry, [&](const Row& row) {
    if (row.role == RowRole::used)
      tokens.push_back({row.offset, row.token * values.heads() * values.columns()});
  });
  RowCopy copy = copy_of_rows(*this, values.columns());
  copy.target = buffer->before();
  copy.source = values.bytes();
  copy.from = {values.columns(), 1, copy.group_columns};
  copy.tokens = tokens;
  buffer->memory().copy_rows(copy);
}

DenseTensor PlacedTensor::take(std::int64_t tokens, const RowMap& rows) const {
  const auto columns = static_cast<int>(geometry.sizes[Axis::column]);
  RowCopy copy = copy_of_rows(*this, columns);
  DenseTensor values(*format_in(dtype), tokens, copy.heads, columns,
                     buffer->is_on_gpu() ? &buffer->memory() : nullptr);
  std::vector<RowCopy::Token> wanted;
  std::vector<RowCopy::Token> all;
  visit_tokens(rows, geometry, [&](const Row& row) {
    if (row.role == RowRole::used) wanted.push_back({row.token * copy.heads * columns, row.offset});
    all.push_back({row.offset, row.offset});
  });
  const auto bytes = static_cast<std::size_t>(geometry.span * element());
  RowCopy gather = copy;
  gather.target = values.row(0, 0);
  gather.to = {columns, 1, copy.group_columns};
  gather.source = {buffer->after(), bytes};
  gather.tokens = wanted;
  values.memory().copy_rows(gather);

  copy.target = buffer->after();
  copy.source = {buffer->before(), bytes};
  copy.tokens = all;
  buffer->memory().copy_rows(copy);
  return values;
}

std::vector<std::int32_t> PlacedTensor::take_integers() const {
  const std::span written(reinterpret_cast<std::int32_t*>(buffer->after()), geometry.span);
  std::vector<std::int32_t> values(written.begin(), written.end());
  std::ranges::copy(before<std::int32_t>(), written.begin());
  return values;
}

const PlacedTensor& GuardedTensors::add(TensorSpec spec) {
  Buffer* buffer = spec.inside.empty() ? nullptr : (*this)[spec.inside].buffer;
  PlacedTensor& tensor = tensors_.emplace_back(PlacedTensor{std::move(spec), buffer});
  const Geometry& shape = tensor.geometry;
  const std::int64_t bytes = shape.span * tensor.element();
  if (buffer == nullptr) {
    tensor.buffer = &buffers_.emplace_back(
        arena_, BufferShape{tensor.name, bytes, std::max(tensor.alignment, tensor.element()), guard_,
                            std::move(tensor.used).value_or(std::vector<Extent>{{0, bytes}}),
                            tensor.may_stay_on_gpu});
  }
  AttnfuzzTensor& passed = tensor.passed = {.data = tensor.buffer->device() + shape.offset * tensor.element(),
                                            .dtype = tensor.dtype};
  for (const Axis axis : shape.axes) {
    const bool grouped = axis == Axis::column && shape.group > 0;
    if (grouped) {
      passed.shape[passed.ndim] = shape.sizes[axis] / shape.group;
      passed.strides[passed.ndim++] = shape.group_stride;
    }
    passed.shape[passed.ndim] = grouped ? shape.group : shape.sizes[axis];
    passed.strides[passed.ndim++] = shape.strides[axis];
  }
  return tensor;
}

const PlacedTensor& GuardedTensors::add_array(std::string_view name, AttnfuzzDtype dtype,
                                              std::vector<std::int64_t> shape, int alignment,
                                              std::int64_t row_pad, bool is_output) {
  Geometry geometry{shape.size() == 2 ? std::vector{Axis::batch, Axis::column} : std::vector{Axis::column}};
  const std::int64_t rows = geometry.sizes[Axis::batch] = shape.size() == 2 ? shape.front() : 1;
  const std::int64_t width = geometry.sizes[Axis::column] = shape.back();
  geometry.strides[Axis::batch] = width + row_pad;
  geometry.strides[Axis::column] = 1;
  geometry.span = rows == 0 ? 0 : (rows - 1) * (width + row_pad) + width;
  return add({name, is_output, dtype, std::move(geometry), alignment});
}

const PlacedTensor* GuardedTensors::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors_, name, &PlacedTensor::name);
  return found == tensors_.end() ? nullptr : &*found;
}

void GuardedTensors::upload() const {
  std::vector<Copy> copies;
  for (const Buffer& buffer : buffers_) buffer.add_uploads(copies);
  arena_.device().upload(copies);
}

void GuardedTensors::download() const {
  std::vector<Copy> copies;
  for (const Buffer& buffer : buffers_) buffer.add_downloads(copies);
  arena_.device().download(copies);
}

std::vector<std::pair<Copy, Copy>> GuardedTensors::stretches() const {
  std::vector<Copy> before;
  std::vector<Copy> after;
  for (const Buffer& buffer : buffers_) {
    buffer.add_uploads(before);
    buffer.add_downloads(after);
  }
  std::vector<std::pair<Copy, Copy>> both;
  both.reserve(before.size());
  for (std::size_t i = 0; i < before.size(); ++i) both.emplace_back(before[i], after[i]);
  return both;
}

void GuardedTensors::save_images(std::vector<std::string>& images) const {
  for (const auto& [before, after] : stretches()) {
    const bool has_changed = std::memcmp(before.host, after.host, after.bytes) != 0;
    images.emplace_back(reinterpret_cast<const char*>(after.host), has_changed ? after.bytes : 0);
  }
}

void GuardedTensors::load_images(std::span<const std::string>& images) const {
  for (const auto& [before, after] : stretches()) {
    if (images.empty() || (!images.front().empty() && images.front().size() != after.bytes))
      throw SubjectFault{Fault::error, "the subject's process gave an answer that does not fit the call"};
    const void* source =
        images.front().empty() ? static_cast<const void*>(before.host) : images.front().data();
    std::memcpy(after.host, source, after.bytes);
    images = images.subspan(1);
  }
}

void GuardedTensors::check_the_rest() const {
  for (const PlacedTensor& tensor : tensors_) {
    const auto change = tensor.inside.empty() ? tensor.buffer->first_change() : std::nullopt;
    if (!change) continue;
    throw SubjectFault{tensor.is_output ? Fault::stray_write : Fault::changed_input,
                       fmt::format("byte {} of the buffer of {} changed{}", *change, tensor.name,
                                   tensor.is_output ? ", and no element lies there" : "")};
  }
}

}  // namespace attnfuzz
