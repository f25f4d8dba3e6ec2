#include "recording/io/array.hpp"

#include <fmt/format.h>

#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

using Kind = Storage::Kind;

constexpr std::string_view kUnreadType = "a type that attnfuzz does not read";

constexpr StorageType type_for(Dtype dtype, Kind kind, const char* safetensors,
                               const char* torch_class = "") {
  return {{kind, bytes_of(dtype)}, name_of(dtype), format_of(dtype).library_name, safetensors, torch_class};
}

constexpr StorageType kStorageTypes[] = {
    type_for(Dtype::fp16, Kind::floating, "F16", "HalfStorage"),
    type_for(Dtype::bf16, Kind::brain_floating, "BF16", "BFloat16Storage"),
    type_for(Dtype::fp32, Kind::floating, "F32", "FloatStorage"),
    type_for(Dtype::e4m3, Kind::e4m3, "F8_E4M3"),
    type_for(Dtype::e5m2, Kind::e5m2, "F8_E5M2"),
    {{Kind::e4m3fnuz}, "e4m3fnuz", "float8_e4m3fnuz", "F8_E4M3FNUZ"},
    {{Kind::e5m2fnuz}, "e5m2fnuz", "float8_e5m2fnuz", "F8_E5M2FNUZ"},
    {{Kind::floating, 8}, "fp64", "float64", "F64", "DoubleStorage"},
    {{Kind::boolean}, "bool", "bool", "BOOL", "BoolStorage"},
    {{Kind::signed_integer, 1}, "int8", "int8", "I8", "CharStorage"},
    {{Kind::signed_integer, 2}, "int16", "int16", "I16", "ShortStorage"},
    {{Kind::signed_integer, 4}, "int32", "int32", "I32", "IntStorage"},
    {{Kind::signed_integer, 8}, "int64", "int64", "I64", "LongStorage"},
    {{Kind::unsigned_integer, 1}, "uint8", "uint8", "U8", "ByteStorage"},
    {{Kind::unsigned_integer, 2}, "uint16", "uint16", "U16"},
    {{Kind::unsigned_integer, 4}, "uint32", "uint32", "U32"},
    {{Kind::unsigned_integer, 8}, "uint64", "uint64", "U64"},
    {{Kind::opaque_byte}, "an 8-bit type such as FP8", "void8"},
    {{Kind::opaque, 2}, "raw 16-bit words", "void16"},
    {{Kind::other, 8}, kUnreadType, "", "C64", "ComplexFloatStorage"},
    {{Kind::other, 16}, kUnreadType, "", "", "ComplexDoubleStorage"}};
static_assert(std::ranges::all_of(names(Dtype{}), [](std::string_view name) {
  return std::ranges::count(kStorageTypes, name, &StorageType::name) == 1;
}));

}  // namespace

std::span<const StorageType> storage_types() { return kStorageTypes; }

Storage storage_named(std::string_view StorageType::* column, std::string_view name) {
  const StorageType* type = std::ranges::find(kStorageTypes, name, column);
  return name.empty() || type == std::end(kStorageTypes) ? Storage{Kind::other, 0} : type->storage;
}

Storage Storage::named(std::string_view name) { return storage_named(&StorageType::library, name); }

std::string Storage::name() const {
  const StorageType* type = std::ranges::find(kStorageTypes, Storage{kind, bytes}, &StorageType::storage);
  return std::string(type == std::end(kStorageTypes) ? kUnreadType : type->name);
}

std::optional<Dtype> Storage::dtype_among(EnumSet<Dtype> formats) const {
  const std::optional<Dtype> dtype = from_name<Dtype>(name());
  return dtype && formats.has(*dtype) ? dtype : std::nullopt;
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
  if (shape.size() > kMostAxes) reject("{} has more than the limit of {} axes", excerpt(name), kMostAxes);
  // An axis of size 0 counts as 1 here, so that no later product of sizes and strides can overflow.
  std::int64_t stride = 1;
  for (int i = 0; i < rank(); ++i) {
    const int axis = fortran_order ? i : rank() - 1 - i;
    strides[axis] = stride;
    stride = saturating_product({stride, std::max<std::int64_t>(shape[axis], 1)});
    if (shape[axis] < 0 || stride > kSaturated >> 10) throw Error(title() + " has an impossible shape");
  }
  if (const std::int64_t needed = saturating_product({count(), storage.bytes}); needed != size) {
    reject("{}{} of {} takes {}, but has {}", size < needed ? "is cut short: " : "", title(), storage.name(),
           counted(needed, "byte"), with_commas(size));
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
  return source_->loaded->from(count() == 0 ? 0 : offset * storage.bytes);
}

std::vector<double> Array::values(std::int64_t most) const {
  if (!storage.is_plain() && !storage.fp8()) throw Error(title() + " is stored as " + storage.name());
  if (count() > most) reject("{} has more than {}", title(), counted(most, "number"));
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
  // Building an array whose elements have size 0 validates the shape without needing any memory.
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
    reject("is cut short: {} reaches past the end of its data", view.title());
  if (view.count() > std::max(span, kMostRepeated)) {
    reject("{} repeats its data past the limit of {} elements; save it before it is expanded", view.title(),
           with_commas(kMostRepeated));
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

}  // namespace attnfuzz::recording
