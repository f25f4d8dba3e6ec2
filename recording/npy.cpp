// NumPy's format, as numpy.lib.format describes it: a magic string, a version, the length of a header that is
// a Python dict, the header, then the elements.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "problem/field.hpp"
#include "recording/formats.hpp"
#include "recording/metadata.hpp"

namespace attnfuzz::recording {
namespace {

using Kind = Storage::Kind;

/// NumPy itself refuses one of more than 10,000.
constexpr std::uint64_t kMostHeaderBytes = 1 << 15;

struct Header {
  char code = 0;  ///< Of the kind of element, such as f.
  int size = 0;   ///< The number that follows it.
  bool big_endian = false;
  bool fortran_order = false;
  Shape shape;
  std::int64_t end = 0;
};

Header read_header(const Bytes& start) {
  const std::string_view text = start.text();
  if (!text.starts_with(kNpyMagic) && !kNpyMagic.starts_with(text)) throw Error("is not in NumPy's format");
  constexpr const char* kCutShort = "is cut short within its header";
  if (text.size() < 12) throw Error(kCutShort);
  const int version = static_cast<unsigned char>(text[6]);
  if (version < 1 || version > 3)
    throw Error(fmt::format("is in version {} of NumPy's format, and only 1 to 3 are known", version));
  const int length_bytes = version == 1 ? 2 : 4;
  const std::uint64_t length = read_unsigned(start.data() + 8, length_bytes);
  if (length > kMostHeaderBytes)
    throw Error(fmt::format("its header is past the limit of {} KiB", kMostHeaderBytes >> 10U));
  Header header{.end = 8 + length_bytes + static_cast<std::int64_t>(length)};
  if (header.end > start.size) throw Error(kCutShort);
  try {
    const auto document = parse_json(python_as_json(text.substr(8 + length_bytes, length)));
    const Field root(*document, "");
    root.at("fortran_order").read(header.fortran_order);
    root.at("shape").read(header.shape);
    if (root.at("descr").is_array()) return header;
    auto type = root.at("descr").as<std::string>();
    header.big_endian = type.starts_with('>');
    type.erase(0, type.find_first_not_of("<>|="));
    if (type.empty()) root.at("descr").refuse("names no type");
    header.code = type.front();
    std::from_chars(type.data() + 1, type.data() + type.size(), header.size);
  } catch (const Error& error) {
    throw Error(std::string("its header is damaged: ") + error.what());
  }
  return header;
}

/// Elements of another kind get no size. Of ml_dtypes' 8-bit types, only e5m2 has the code f.
Storage storage_of(const Header& header) {
  const int size = header.size;
  const auto with = [&](Kind kind) { return Storage{kind, size, header.big_endian && size > 1}; };
  if (size >= 1 && size <= 8 && std::has_single_bit(static_cast<unsigned>(size))) {
    if (header.code == 'b' && size == 1) return with(Kind::boolean);
    if (header.code == 'i') return with(Kind::signed_integer);
    if (header.code == 'u') return with(Kind::unsigned_integer);
    if (header.code == 'f' && size > 1) return with(Kind::floating);
    if (header.code == 'V' && size == 2) return with(Kind::opaque);
    if (header.code == 'V' && size == 1) return with(Kind::opaque_byte);
    if (header.code == 'f') return with(Kind::e5m2);
  }
  return {Kind::other, 0};
}

/// Of a single string. What is not ASCII cannot be part of an option.
std::string text_of(const Header& header, const Bytes& data) {
  const int width = header.code == 'U' ? 4 : 1;
  if (header.size < 0 || data.size < std::int64_t{header.size} * width) throw Error("is cut short");
  std::string text;
  for (std::int64_t i = 0; i < header.size; ++i) {
    const std::uint64_t code = read_unsigned(data.data() + i * width, width, header.big_endian);
    if (code != 0) text += code < 0x80 ? static_cast<char>(code) : '?';
  }
  return text;
}

/// np.savez(scale=None) pickles an array that holds just None. Such a pickle ends with a list of that one
/// element, which protocols 3 and 4 spell in these ways.
bool is_pickled_none(std::string_view pickle) {
  constexpr std::size_t kMostBytes = 200;
  if (pickle.size() > kMostBytes || pickle.size() < 12) return false;
  if (pickle.ends_with("b\x89]\x94Nat\x94"
                       "b."))
    return true;
  const std::string_view end = pickle.substr(pickle.size() - 12);
  return end.starts_with("b\x89]q") && end.substr(5, 4) == "Natq" && end.ends_with("b.");
}

std::string header_bytes(const std::string& type, const Shape& shape) {
  constexpr std::size_t kAlignment = 64;
  constexpr std::size_t kBeforeHeader = 10;
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}", type,
                                   fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  header.append(kAlignment - 1 - (kBeforeHeader + header.size()) % kAlignment, ' ') += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(header.size()),
                                       static_cast<char>(header.size() >> 8U)};
  return std::string(kNpyMagic) + version_and_length + header;
}

}  // namespace

void add_npy(const std::string& name, const Bytes& start, std::int64_t size,
             const std::function<Bytes()>& load, Archive& archive) {
  const Header header = read_header(start);
  const bool single = std::ranges::all_of(header.shape, [](std::int64_t count) { return count == 1; });
  const std::string_view first = start.text().substr(header.end, kNpyStartBytes);
  if (header.code == 'O') {
    if (!single) throw Error("is a pickled array of Python objects; save it as an array of numbers");
    if (is_pickled_none(first)) return;
    throw Pickled("holds a pickled Python object, such as a dict", Pickled::Maker::numpy, first);
  }
  if (header.code == 0) throw Error("is a structured array; save each field as an array of its own");
  if ((header.code == 'U' || header.code == 'S') && single && size <= kNpyStartBytes)
    return add_entry({name, text_of(header, start.part(header.end, start.size - header.end))},
                     archive.metadata);
  const Storage storage = storage_of(header);
  const std::int64_t used = storage.bytes == 0 ? 0 : size - header.end;
  archive.arrays.emplace_back(name, storage, header.shape, header.fortran_order, used,
                              [load, used, end = header.end] { return load().part(end, used); });
}

std::string npy_bytes(const Array& array) {
  const Storage& storage = array.storage;
  const auto kind = static_cast<std::size_t>(storage.kind);
  const char code = storage.kind < Kind::brain_floating ? std::string_view("biuf").at(kind) : 'V';
  return header_bytes(fmt::format("{}{}{}", storage.bytes == 1 ? '|' : '<', code, storage.bytes), array.shape)
      .append(array.bytes().text());
}

std::string npy_bytes(std::string_view text) {
  std::string bytes = header_bytes(fmt::format("<U{}", text.size()), {});
  for (const char letter : text) bytes += {letter, 0, 0, 0};
  return bytes;
}

}  // namespace attnfuzz::recording
