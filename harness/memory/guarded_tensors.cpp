#include "harness/memory/guarded_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace attnfuzz {
namespace {

void visit_rows(const RowMap& rows, const Geometry& geometry, const RowVisitor& visit) {
  if (rows) return rows(visit);
  Row row;
  for (; row.token < geometry.sizes[Axis::token]; ++row.token) {
    for (row.head = 0; row.head < geometry.sizes[Axis::head]; ++row.head) {
      row.offset = geometry.offset + row.token * geometry.strides[Axis::token] +
                   row.head * geometry.strides[Axis::head];
      visit(row);
    }
  }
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
  const int element = bytes_of(output.dtype());
  for (std::size_t at = 0; at < output.bytes().size(); at += element) {
    if (is_unwritten(output.dtype(), &output.bytes()[at])) return at / element;
  }
  return std::nullopt;
}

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

void PlacedTensor::fill(float value) const {
  std::array<std::byte, 4> bytes{};
  if (const auto format = format_in(dtype)) {
    store(*format, value, bytes.data());
  } else {
    bytes.fill(static_cast<std::byte>(static_cast<int>(value)));
  }
  buffer->fill(std::span(bytes).first(element()));
}

void PlacedTensor::fill_unwritten() const {
  buffer->fill(std::bit_cast<std::array<std::byte, 4>>(format_of(*format_in(dtype)).unwritten));
}

void PlacedTensor::write(const DenseTensor& values, const RowMap& rows) const {
  const std::int64_t run = geometry.group > 0 ? geometry.group : values.columns();
  visit_rows(rows, geometry, [&](const Row& row) {
    for (std::int64_t first = 0; row.role == RowRole::used && first < values.columns(); first += run) {
      copy_columns(buffer->before() + (row.offset + geometry.column_offset(first)) * element(),
                   geometry.strides[Axis::column], values.row(row.token, row.head) + first * element(), 1,
                   run, element());
    }
  });
}

DenseTensor PlacedTensor::take(std::int64_t tokens, const RowMap& rows) const {
  const auto columns = static_cast<int>(geometry.sizes[Axis::column]);
  const std::int64_t stride = geometry.strides[Axis::column];
  DenseTensor values(*format_in(dtype), tokens, static_cast<int>(geometry.sizes[Axis::head]), columns);
  visit_rows(rows, geometry, [&](const Row& row) {
    std::byte* written = buffer->after() + row.offset * element();
    if (row.role == RowRole::used)
      copy_columns(values.row(row.token, row.head), 1, written, stride, columns, element());
    copy_columns(written, stride, buffer->before() + row.offset * element(), stride, columns, element());
  });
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
                            std::move(tensor.used).value_or(std::vector<Extent>{{0, bytes}})});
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
