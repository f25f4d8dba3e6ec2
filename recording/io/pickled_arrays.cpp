#include "recording/io/pickled_arrays.hpp"

#include <algorithm>
#include <numeric>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"

namespace attnfuzz::recording {
namespace {

constexpr Storage kRawBytes{Storage::Kind::unsigned_integer, 1};

std::string last_word(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// Returns the element type of a class such as torch.HalfStorage.
Storage storage_of_class(const Pickled& storage_class) {
  const std::string name = last_word(storage_class.name());
  return name == "UntypedStorage" ? kRawBytes : storage_named(&StorageType::torch_class, name);
}

std::string_view storage_key(const Pickled& key) {
  constexpr std::size_t kMostBytes = 256;
  if (key.text().size() > kMostBytes) throw Error("is damaged: the key of a tensor's data is too long");
  return key.text();
}

/// `reference` is ("storage", class, key, device, elements). The device does not matter, since the bytes are
/// in the file. The shape of the result counts bytes, but its `storage` is the element type.
Array referenced_storage(const Pickled& reference, const TorchMemory& memory) {
  const auto found = memory.by_key.find(storage_key(reference.argument(2)));
  if (found == memory.by_key.end()) throw Error("is damaged: the data of a tensor is missing");
  Array bytes = found->second;
  bytes.storage = storage_of_class(reference.argument(1));
  bytes.storage.big_endian = memory.big_endian;
  return bytes;
}

/// The parts of a pickled NumPy array, which are the same for each of the three calls that NumPy uses.
struct NumpyParts {
  const Pickled& type;
  const Pickled& data;
  Shape shape;
  bool fortran_order = false;
  Shape axis_order;  ///< If not empty, the array is transposed into this order afterwards.
};

/// The state is (version, shape, type, Fortran order, data).
NumpyParts parts_in_state(const Pickled& state) {
  return {state.at(2), state.at(4), state.at(1).integers(), state.at(3).integer() != 0};
}

std::optional<NumpyParts> numpy_parts(const Pickled& value) {
  if (value.kind != Pickled::Kind::call) return std::nullopt;
  const std::string name = value.name();
  if (name == "jax._src.array._reconstruct_array") return parts_in_state(value.argument(2));
  if (!name.starts_with("numpy.")) return std::nullopt;
  if (name.ends_with(".multiarray._reconstruct") && value.state != nullptr)
    return parts_in_state(*value.state);
  if (name.ends_with(".multiarray.scalar")) return NumpyParts{value.argument(0), value.argument(1)};
  if (!name.ends_with(".numeric._frombuffer")) return std::nullopt;
  const std::string_view order = value.argument(3).text();
  return NumpyParts{value.argument(1), value.argument(0), value.argument(2).integers(), order == "F",
                    order == "K" ? value.argument(4).integers() : Shape()};
}

/// Returns the code of a NumPy type as in an .npy header, such as "<f4". It is empty for an ml_dtypes type.
std::string numpy_code(const Pickled& type) {
  if (type.argument(0).kind != Pickled::Kind::text) return "";
  return excerpt(type.state != nullptr ? type.state->at(1).text() : "|") + excerpt(type.argument(0).text());
}

Storage storage_of_type(const Pickled& type) {
  const std::string code = numpy_code(type);
  return code.empty() ? Storage::named(last_word(type.argument(0).name())) : numpy_storage(code);
}

Array transposed_by(const Array& array, const Shape& order) {
  Shape axes(array.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(order, axes)) throw Error("is damaged: an array has an impossible order");
  Array turned = array;
  for (std::size_t i = 0; i < order.size(); ++i) {
    turned.shape[i] = array.shape[order[i]];
    turned.strides[i] = array.strides[order[i]];
  }
  return turned;
}

/// Protocol 2 has no bytes type. Python decodes the bytes as Latin-1 and saves the resulting text as UTF-8.
Bytes latin1_bytes(std::string_view utf8) {
  const Scratch decoded(std::ssize(utf8));
  std::int64_t size = 0;
  for (std::size_t at = 0; at < utf8.size(); ++at) {
    unsigned code = static_cast<unsigned char>(utf8[at]);
    if (code >= 0x80) {
      if ((code != 0xc2 && code != 0xc3) || ++at == utf8.size())
        throw Error("is damaged: an array's bytes cannot be decoded");
      code = code << 6U | (static_cast<unsigned char>(utf8[at]) & 0x3fU);
    }
    decoded.data()[size++] = static_cast<std::byte>(code);
  }
  return decoded.bytes().part(0, size);
}

}  // namespace

bool is_older_torch_file(std::string_view start) {
  // The file starts with a pickled magic number. From protocol 4 on, a frame header comes before it.
  constexpr std::string_view kNumber = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  return is_pickle(start) && start.substr(0, 11 + kNumber.size()).find(kNumber) != std::string_view::npos;
}

const Pickled& read_older_torch_file(PickleReader& reader, TorchMemory& memory) {
  // The first three pickles are the magic number, a version, and a description of the machine.
  for (int i = 0; i < 3; ++i) reader.next();
  const Pickled& saved = reader.next();
  const Pickled& keys = reader.next();
  std::map<std::string_view, int> widths;
  for (const Pickled& value : reader.values()) {
    if (value.kind == Pickled::Kind::persistent)
      widths.try_emplace(storage_key(value.argument(2)), storage_of_class(value.argument(1)).bytes);
  }
  // Each storage follows as its number of elements and its bytes, which are always little-endian.
  Bytes rest = reader.rest();
  for (const Pickled* key : keys.items) {
    const int width = widths[storage_key(*key)];
    if (width == 0) throw Error("has a tensor of a type that attnfuzz does not read");
    if (rest.size < 8 || read_unsigned(rest.data(), 8) > static_cast<std::uint64_t>(rest.size - 8) / width)
      throw Error("is cut short within a tensor");
    const std::int64_t size = static_cast<std::int64_t>(read_unsigned(rest.data(), 8)) * width;
    memory.by_key.emplace(storage_key(*key), Array("", kRawBytes, {size}, rest.part(8, size)));
    rest = rest.from(8 + size);
  }
  if (rest.size > 0) throw Error("has more data after its last tensor; save each call in a file of its own");
  return saved;
}

std::optional<Array> PickledArrays::array(const Pickled& value) {
  // A Parameter, or a tensor with attributes, wraps the call that makes the tensor.
  constexpr int kMostWrappers = 4;
  if (value.kind != Pickled::Kind::call) return std::nullopt;
  std::string maker = value.name();
  const Pickled* arguments = value.arguments;
  if (!maker.starts_with("torch.")) return numpy_array(value);
  for (int i = 0; i < kMostWrappers; ++i) {
    // Other subclasses are not unwrapped, since their memory may not hold their values. PyTorch's causal
    // masks are an example.
    if (maker == "torch._tensor._rebuild_from_type_v2" &&
        is_among(arguments->at(1).name(), "torch.Tensor torch.nn.parameter.Parameter")) {
      maker = arguments->at(0).name();
      arguments = &arguments->at(2);
    } else if (maker.starts_with("torch._utils._rebuild_parameter") &&
               arguments->at(0).arguments != nullptr) {
      maker = arguments->at(0).name();
      arguments = arguments->at(0).arguments;
    } else {
      break;
    }
  }
  return tensor(maker, *arguments);
}

/// The arguments start with (storage, offset, shape, strides). Version 3 has the type as the seventh.
std::optional<Array> PickledArrays::tensor(const std::string& maker, const Pickled& arguments) {
  const bool has_type = maker == "torch._utils._rebuild_tensor_v3";
  if (!has_type && maker != "torch._utils._rebuild_tensor_v2") return std::nullopt;
  // An extra dict marks the tensor as the negation or the conjugate of its memory, which is not supported.
  const std::size_t extra = has_type ? 7 : 6;
  if (arguments.items.size() > extra && !arguments.at(extra).items.empty()) return std::nullopt;
  Array bytes = torch_storage(arguments.at(0));
  Storage storage = has_type ? Storage::named(last_word(arguments.at(6).name())) : bytes.storage;
  storage.big_endian = bytes.storage.big_endian && storage.bytes > 1;
  bytes.storage = kRawBytes;
  return bytes.viewed(storage, arguments.at(2).integers(), arguments.at(3).integers(),
                      arguments.at(1).integer());
}

Array PickledArrays::torch_storage(const Pickled& value) {
  if (value.kind == Pickled::Kind::persistent) return referenced_storage(value, memory_);
  // A tensor in a plain pickle carries its storage as a whole file of the older format.
  if (value.name() != "torch.storage._load_from_bytes") throw Error("is damaged: a tensor has no storage");
  const Bytes file = bytes_in(value.argument(0));
  if (const auto found = embedded_.find(file.data()); found != embedded_.end()) return found->second;
  PickleReader reader(file);
  TorchMemory own;
  const Pickled& reference = read_older_torch_file(reader, own);
  return embedded_[file.data()] = referenced_storage(reference, own);
}

std::optional<Array> PickledArrays::numpy_array(const Pickled& value) {
  const std::optional<NumpyParts> parts = numpy_parts(value);
  if (!parts || objects(value) != nullptr) return std::nullopt;
  const Storage storage = storage_of_type(parts->type);
  Bytes bytes = storage.bytes == 0 ? Bytes() : bytes_in(parts->data);
  const Array array("an array", storage, parts->shape, parts->fortran_order, bytes.size,
                    [bytes] { return bytes; });
  return parts->axis_order.empty() ? array : transposed_by(array, parts->axis_order);
}

std::optional<std::string> PickledArrays::text(const Pickled& value) {
  const std::optional<NumpyParts> parts = numpy_parts(value);
  if (!parts || !is_numpy_text(numpy_code(parts->type), parts->shape)) return std::nullopt;
  return numpy_text(numpy_code(parts->type), bytes_in(parts->data));
}

const Pickled* PickledArrays::objects(const Pickled& value) {
  const std::optional<NumpyParts> parts = numpy_parts(value);
  if (!parts || parts->data.kind != Pickled::Kind::sequence || parts->shape.size() > 1) return nullptr;
  return parts->shape.empty() ? &parts->data.at(0) : &parts->data;
}

std::optional<std::string> PickledArrays::type_name(const Pickled& value) {
  if (value.kind != Pickled::Kind::call || value.name() != "numpy.dtype") return std::nullopt;
  return storage_of_type(value).name();
}

Bytes PickledArrays::bytes_in(const Pickled& value) {
  if (value.kind == Pickled::Kind::bytes) return value.data;
  if (value.name() == "__builtin__.bytes") return {};
  if (value.name() != "_codecs.encode") throw Error("is damaged: an array has no data");
  const Pickled& text = value.argument(0);
  const auto found = decoded_.find(&text);
  return found != decoded_.end() ? found->second : decoded_[&text] = latin1_bytes(text.text());
}

}  // namespace attnfuzz::recording
