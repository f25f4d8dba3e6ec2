#include "recording/io/array.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/error.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {

std::string Storage::name() const {
  switch (kind) {
    case Kind::boolean: return "bool";
    case Kind::signed_integer: return fmt::format("int{}", 8 * bytes);
    case Kind::unsigned_integer: return fmt::format("uint{}", 8 * bytes);
    case Kind::floating: return fmt::format("fp{}", 8 * bytes);
    case Kind::brain_floating: return "bf16";
    case Kind::opaque: return "raw 16-bit words";
    case Kind::opaque_byte: return "an 8-bit type such as FP8";
    case Kind::e4m3: return "e4m3";
    case Kind::e5m2: return "e5m2";
    case Kind::e4m3fnuz: return "e4m3fnuz";
    case Kind::e5m2fnuz: return "e5m2fnuz";
    case Kind::other: break;
  }
  return "a type that attnfuzz does not read";
}

Storage Storage::named(std::string_view name) {
  constexpr std::pair<std::string_view, Storage> kNamed[] = {{"bool", {Kind::boolean}},
                                                             {"bfloat16", {Kind::brain_floating, 2}},
                                                             {"float16", {Kind::floating, 2}},
                                                             {"float32", {Kind::floating, 4}},
                                                             {"float64", {Kind::floating, 8}},
                                                             {"float8_e4m3fn", {Kind::e4m3}},
                                                             {"float8_e5m2", {Kind::e5m2}},
                                                             {"float8_e4m3fnuz", {Kind::e4m3fnuz}},
                                                             {"float8_e5m2fnuz", {Kind::e5m2fnuz}},
                                                             {"void8", {Kind::opaque_byte}},
                                                             {"void16", {Kind::opaque, 2}}};
  for (const auto& [known, storage] : kNamed) {
    if (name == known) return storage;
  }
  for (const Kind integer : {Kind::signed_integer, Kind::unsigned_integer}) {
    for (const int width : {1, 2, 4, 8}) {
      if (const Storage storage{integer, width}; name == storage.name()) return storage;
    }
  }
  return {Kind::other, 0};
}

double Storage::read(const std::byte* element) const {
  const std::uint64_t bits = read_unsigned(element, bytes, big_endian);
  const int spare = 64 - 8 * bytes;
  switch (kind) {
    case Kind::boolean: return bits != 0 ? 1 : 0;
    case Kind::signed_integer: return static_cast<double>(static_cast<std::int64_t>(bits << spare) >> spare);
    case Kind::floating:
      if (bytes == 8) return std::bit_cast<double>(bits);
      return bytes == 4 ? std::bit_cast<float>(static_cast<std::uint32_t>(bits)) : fp16_to_float(bits);
    case Kind::brain_floating:
    case Kind::opaque: return bf16_to_float(bits);
    case Kind::e4m3: return fp8_to_float(Dtype::e4m3, bits);
    case Kind::e5m2: return fp8_to_float(Dtype::e5m2, bits);
    default: return static_cast<double>(bits);
  }
}

Array::Array(std::string called, Storage stored, Shape sizes, bool fortran_order, std::int64_t size,
             std::function<Bytes()> load)
    : name(std::move(called)),
      storage(stored),
      shape(std::move(sizes)),
      strides(shape.size()),
      source_(std::make_shared<Source>(Source{std::move(load)})) {
  if (shape.size() > kMostAxes)
    throw Error(fmt::format("{} has more than the limit of {} axes", excerpt(name), kMostAxes));
  // An empty array counts as if it were not, so that no product of its sizes and strides can overflow.
  std::int64_t stride = 1;
  for (int i = 0; i < rank(); ++i) {
    const int axis = fortran_order ? i : rank() - 1 - i;
    strides[axis] = stride;
    stride = saturating_product({stride, std::max<std::int64_t>(shape[axis], 1)});
    if (shape[axis] < 0 || stride > kSaturated >> 10) throw Error(title() + " has an impossible shape");
  }
  if (const std::int64_t needed = saturating_product({count(), storage.bytes}); needed != size) {
    throw Error(fmt::format("{}{} of {} takes {}, but has {}", size < needed ? "is cut short: " : "", title(),
                            storage.name(), counted(needed, "byte"), with_commas(size)));
  }
}

Array::Array(std::string called, Storage stored, Shape sizes, const Bytes& bytes)
    : Array(std::move(called), stored, std::move(sizes), false, bytes.size, [bytes] { return bytes; }) {}

Array Array::of(std::string called, const std::vector<double>& values) {
  return {std::move(called),
          {Storage::Kind::floating, sizeof(double)},
          {std::ssize(values)},
          copy_of({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double)})};
}

std::int64_t Array::count() const {
  std::int64_t product = 1;
  for (const std::int64_t size : shape) product *= size;
  return product;
}

std::string Array::title() const { return excerpt(name) + " " + shape_text(shape); }

Bytes Array::bytes() const {
  if (!source_->loaded) source_->loaded = source_->load();
  const std::int64_t skipped = count() == 0 ? 0 : offset * storage.bytes;
  return source_->loaded->part(skipped, source_->loaded->size - skipped);
}

std::vector<double> Array::values(std::int64_t most) const {
  if (!storage.is_plain() && !storage.fp8()) throw Error(title() + " is of " + storage.name());
  if (count() > most) throw Error(fmt::format("{} has more than {}", title(), counted(most, "number")));
  const Bytes stored = bytes();
  std::vector<double> all(count());
  for (std::int64_t i = 0; i < std::ssize(all); ++i)
    all[i] = storage.read(stored.data() + place_of(i) * storage.bytes);
  return all;
}

std::int64_t Array::place_of(std::int64_t index) const {
  std::int64_t element = 0;
  for (int axis = rank(); axis-- > 0; index /= shape[axis]) element += index % shape[axis] * strides[axis];
  return element;
}

Array Array::viewed(Storage stored, Shape sizes, Shape steps, std::int64_t first) const {
  // An array of elements without a size checks the shape, and needs no memory.
  Array view("a tensor", {Storage::Kind::other, 0}, std::move(sizes), Bytes());
  const auto is_impossible = [](std::int64_t step) { return step < 0 || step > kSaturated >> 10; };
  if (steps.size() != view.shape.size() || is_impossible(first) || std::ranges::any_of(steps, is_impossible))
    throw Error(view.title() + " has impossible strides");
  view.storage = stored;
  if (view.count() == 0 || stored.bytes == 0) return view;
  std::int64_t span = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    view.strides[axis] = view.shape[axis] == 1 ? 1 : steps[axis];
    span = saturating_sum(span, saturating_product({view.shape[axis] - 1, steps[axis]}));
  }
  if (saturating_product({saturating_sum(first, span), stored.bytes}) > count())
    throw Error(fmt::format("is cut short: {} reaches past the end of its data", view.title()));
  if (view.count() > std::max(span, kMostRepeated)) {
    throw Error(
        fmt::format("{} repeats its data past the limit of {} elements; save it before it is expanded",
                    view.title(), with_commas(kMostRepeated)));
  }
  view.offset = first;
  view.source_ = source_;
  return view;
}

Array Array::packed() const {
  const std::int64_t size = count() * storage.bytes;
  Array copy(name, storage, shape, false, size, [whole = *this, size] {
    const Scratch target(size);
    const Bytes stored = whole.bytes();
    const int width = whole.storage.bytes;
    for (std::int64_t i = 0; i * width < size; ++i)
      std::memcpy(target.data() + i * width, stored.data() + whole.place_of(i) * width, width);
    return target.bytes();
  });
  return copy.squeezed().strides == squeezed().strides ? *this : copy;
}

Array Array::squeezed() const {
  Array rest = *this;
  for (int axis = rank(); axis-- > 0;) {
    if (shape[axis] != 1) continue;
    rest.shape.erase(rest.shape.begin() + axis);
    rest.strides.erase(rest.strides.begin() + axis);
  }
  return rest;
}

Array Array::with_last_axis(std::int64_t size) const {
  Array cut = *this;
  cut.shape.back() /= size;
  cut.strides.back() *= size;
  cut.shape.push_back(size);
  cut.strides.push_back(strides.back());
  return cut;
}

Array Array::with_new_axis(int axis) const {
  Array more = *this;
  more.shape.insert(more.shape.begin() + axis, 1);
  more.strides.insert(more.strides.begin() + axis, 0);
  return more;
}

Array Array::sliced(int axis, std::int64_t first, std::int64_t size, std::int64_t step) const {
  Array part = *this;
  part.offset += first * strides[axis];
  part.shape[axis] = size;
  part.strides[axis] *= step;
  return part;
}

Array Array::at(int axis, std::int64_t index) const {
  Array one = sliced(axis, index, 1);
  one.shape.erase(one.shape.begin() + axis);
  one.strides.erase(one.strides.begin() + axis);
  return one;
}

const Array* Archive::find(std::string_view name) const {
  const auto found = std::ranges::find(arrays, name, &Array::name);
  return found == arrays.end() ? nullptr : &*found;
}

std::string path_to(const std::string& parent, const std::string& key) {
  return parent.empty() ? key : parent + "/" + key;
}

std::string leaf_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string shape_text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string excerpt(std::string_view text) {
  constexpr std::size_t kMostBytes = 80;
  return std::string(text.substr(0, kMostBytes)) + (text.size() > kMostBytes ? "..." : "");
}

}  // namespace attnfuzz::recording
