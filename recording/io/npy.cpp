// NumPy's format, as numpy.lib.format describes it: a magic string, a version, the length of a header that is
// a Python dict, the header, then the elements.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/field.hpp"

namespace attnfuzz::recording {
namespace {

using Kind = Storage::Kind;

/// NumPy itself refuses a header of more than 10,000 bytes.
constexpr std::uint64_t kMostHeaderBytes = 1 << 15;

struct NumpyType {
  char letter = 0;  ///< The kind of element, such as f.
  int size = 0;     ///< The number that follows the letter.
  bool big_endian = false;
};

NumpyType numpy_type(std::string_view code) {
  NumpyType type{.big_endian = code.starts_with('>')};
  code.remove_prefix(std::min(code.find_first_not_of("<>|="), code.size()));
  if (code.empty()) return type;
  type.letter = code.front();
  std::from_chars(code.data() + 1, code.data() + code.size(), type.size);
  return type;
}

struct Header {
  std::string code;  ///< The type code. It is empty for a structured array.
  bool fortran_order = false;
  Shape shape;
  std::int64_t end = 0;
};

/// The header is Latin-1 in versions 1 and 2 and UTF-8 in version 3. It never has a byte-order mark.
std::string header_as_utf8(std::string_view header, int version) {
  if (header.starts_with("\xef\xbb\xbf")) throw Error("it starts with a byte-order mark");
  std::string utf8;
  for (const unsigned char c : header) {
    const bool takes_two_bytes = version < 3 && c >= 0x80;
    if (takes_two_bytes) utf8 += static_cast<char>(0xc0U | c >> 6U);
    utf8 += static_cast<char>(takes_two_bytes ? c & 0xbfU : c);
  }
  return utf8;
}

Header read_header(const Bytes& start) {
  const std::string_view text = start.text();
  if (!text.starts_with(kNpyMagic) && !kNpyMagic.starts_with(text)) throw Error("is not in NumPy's format");
  constexpr const char* kCutShort = "is cut short within its header";
  if (text.size() < 12) throw Error(kCutShort);
  const int version = static_cast<unsigned char>(text[6]);
  if (version < 1 || version > 3)
    reject("is in version {} of NumPy's format, and only 1 to 3 are known", version);
  const int length_bytes = version == 1 ? 2 : 4;
  const std::uint64_t length = read_unsigned(start.data() + 8, length_bytes);
  if (length > kMostHeaderBytes) reject("its header is past the limit of {} KiB", kMostHeaderBytes >> 10U);
  Header header{.end = 8 + length_bytes + static_cast<std::int64_t>(length)};
  if (header.end > start.size) throw Error(kCutShort);
  in_context("its header is damaged", [&] {
    const auto document =
        parse_json(python_as_json(header_as_utf8(text.substr(8 + length_bytes, length), version)));
    const Field root(*document, "");
    root.at("fortran_order").read(header.fortran_order);
    root.at("shape").read(header.shape);
    if (root.at("descr").is_array()) return;
    root.at("descr").read(header.code);
    if (numpy_type(header.code).letter == 0) root.at("descr").refuse("names no type");
  });
  return header;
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

Storage numpy_storage(std::string_view code) {
  const auto [letter, size, big_endian] = numpy_type(code);
  Storage storage{Kind::other, size, big_endian && size > 1};
  if (letter == 'b' && size == 1) storage.kind = Kind::boolean;
  if (letter == 'i') storage.kind = Kind::signed_integer;
  if (letter == 'u') storage.kind = Kind::unsigned_integer;
  // Of ml_dtypes' 8-bit types, only e5m2 has the letter f.
  if (letter == 'f') storage.kind = size > 1 ? Kind::floating : Kind::e5m2;
  if (letter == 'V' && size <= 2) storage.kind = size == 2 ? Kind::opaque : Kind::opaque_byte;
  const bool has_usual_size = size >= 1 && size <= 8 && std::has_single_bit(static_cast<unsigned>(size));
  return has_usual_size && storage.kind != Kind::other ? storage : Storage{Kind::other, 0};
}

bool is_numpy_text(std::string_view code, const Shape& shape) {
  constexpr int kMostCharacters = 16'000;
  const NumpyType type = numpy_type(code);
  return (type.letter == 'U' || type.letter == 'S') && type.size <= kMostCharacters &&
         std::ranges::all_of(shape, [](std::int64_t count) { return count == 1; });
}

std::string numpy_text(std::string_view code, const Bytes& data) {
  const NumpyType type = numpy_type(code);
  const int width = type.letter == 'U' ? 4 : 1;
  if (type.size < 0 || data.size < std::int64_t{type.size} * width) throw Error("is cut short");
  std::string text;
  for (std::int64_t i = 0; i < type.size; ++i) {
    const std::uint64_t letter = read_unsigned(data.data() + i * width, width, type.big_endian);
    if (letter != 0) text += letter < 0x80 ? static_cast<char>(letter) : '?';
  }
  return text;
}

void add_npy(const std::string& name, bool as_member, const Bytes& start, std::int64_t size,
             const std::function<Bytes()>& load, Archive& archive) {
  const Header header = read_header(start);
  const auto data = [&] { return load().from(header.end); };
  if (header.code.empty()) throw Error("is a structured array; save each field as an array of its own");
  if (numpy_type(header.code).letter == 'O') return add_pickles(data(), name, as_member, archive);
  if (is_numpy_text(header.code, header.shape))
    return add_entry({name, numpy_text(header.code, data())}, archive.metadata);
  const Storage storage = numpy_storage(header.code);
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

std::string npz_bytes(const Archive& archive, bool compressed) {
  std::vector<std::pair<std::string, std::string>> members;
  members.reserve(archive.arrays.size() + archive.metadata.size());
  for (const Array& array : archive.arrays) members.emplace_back(array.name + ".npy", npy_bytes(array));
  for (const Entry& entry : archive.metadata)
    members.emplace_back(entry.key + ".npy", npy_bytes(entry.value));
  return zip_bytes(members, compressed);
}

}  // namespace attnfuzz::recording
