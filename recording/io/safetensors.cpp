// Eight bytes that give the length of a JSON header, the header, then the tensors' bytes.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/field.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

using Kind = Storage::Kind;

constexpr std::int64_t kLengthBytes = 8;
/// Parsed JSON takes many times the room of its text.
constexpr std::uint64_t kMostJsonBytes = 1 << 22;
constexpr const char* kMetadata = "__metadata__";

struct Type {
  std::string_view name;
  Storage storage;
};
constexpr Type kTypes[] = {{"BOOL", {Kind::boolean, 1}},         {"U8", {Kind::unsigned_integer, 1}},
                           {"I8", {Kind::signed_integer, 1}},    {"U16", {Kind::unsigned_integer, 2}},
                           {"I16", {Kind::signed_integer, 2}},   {"U32", {Kind::unsigned_integer, 4}},
                           {"I32", {Kind::signed_integer, 4}},   {"U64", {Kind::unsigned_integer, 8}},
                           {"I64", {Kind::signed_integer, 8}},   {"F16", {Kind::floating, 2}},
                           {"BF16", {Kind::brain_floating, 2}},  {"F32", {Kind::floating, 4}},
                           {"F64", {Kind::floating, 8}},         {"F8_E4M3", {Kind::e4m3, 1}},
                           {"F8_E5M2", {Kind::e5m2, 1}},         {"F8_E4M3FNUZ", {Kind::e4m3fnuz, 1}},
                           {"F8_E5M2FNUZ", {Kind::e5m2fnuz, 1}}, {"C64", {Kind::other, 8}}};

Array read_tensor(const std::string& name, const Field& field, const Bytes& data) {
  const auto type_name = field.at("dtype").as<std::string>();
  const auto shape = field.at("shape").as<Shape>();
  const auto offsets = field.at("data_offsets").as<Shape>();
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0])
    field.at("data_offsets").refuse("must be a start and an end");
  if (offsets[1] > data.size) {
    throw Error(fmt::format("is cut short: {} ends at byte {} of the data, but there are only {}",
                            excerpt(name), with_commas(offsets[1]), with_commas(data.size)));
  }
  const Bytes bytes = data.part(offsets[0], offsets[1] - offsets[0]);
  const Type* type = std::ranges::find(kTypes, type_name, &Type::name);
  // The format keeps gaining types, and this tensor may not be needed.
  if (type == std::end(kTypes)) return {name, {Kind::other, 0}, shape, Bytes{}};
  return {name, type->storage, shape, bytes};
}

/// The format gives each byte to one tensor. An output that shared an input's bytes would be no kernel's
/// work.
void rule_out_overlaps(const std::vector<Array>& arrays) {
  std::map<const std::byte*, const Array*> by_start;
  const auto size_of = [](const Array& array) { return array.count() * array.storage.bytes; };
  const auto refuse = [](const Array& one, const Array& other) {
    throw Error(
        fmt::format("is damaged: the bytes of {} and {} overlap", excerpt(one.name), excerpt(other.name)));
  };
  for (const Array& array : arrays) {
    if (size_of(array) == 0) continue;
    const auto [place, fresh] = by_start.emplace(array.bytes().data(), &array);
    if (!fresh) refuse(*place->second, array);
  }
  const Array* before = nullptr;
  for (const auto& [start, array] : by_start) {
    if (before != nullptr && start < before->bytes().data() + size_of(*before)) refuse(*before, *array);
    before = array;
  }
}

}  // namespace

Archive read_safetensors(const Bytes& file) {
  const std::uint64_t length = read_unsigned(file.data(), kLengthBytes);
  if (length > static_cast<std::uint64_t>(file.size - kLengthBytes))
    throw Error(
        fmt::format("is cut short: its header takes {} bytes, but the file has {}", length, file.size));
  if (length > kMostJsonBytes)
    throw Error(fmt::format("its header is past the limit of {} MiB", kMostJsonBytes >> 20U));
  const std::int64_t start = kLengthBytes + static_cast<std::int64_t>(length);
  std::shared_ptr<const nlohmann::json> header;
  try {
    header = parse_json(file.text().substr(kLengthBytes, length));
  } catch (const Error& error) {
    throw Error(std::string("its header: ") + error.what());
  }
  if (!header->is_object()) throw Error("its header is not a JSON object");
  Archive archive;
  for (auto member = header->begin(); member != header->end(); ++member) {
    if (member.key() != kMetadata) {
      archive.arrays.push_back(read_tensor(member.key(), Field(*member, excerpt(member.key())),
                                           file.part(start, file.size - start)));
    } else if (member->is_object()) {
      for (Entry& entry : parse_metadata(member->dump())) add_entry(std::move(entry), archive.metadata);
    } else if (!member->is_null()) {
      throw Error("its metadata is not a JSON object");
    }
  }
  rule_out_overlaps(archive.arrays);
  return archive;
}

std::string safetensors_bytes(const Archive& archive) {
  nlohmann::json header = nlohmann::json::object();
  for (const Entry& entry : archive.metadata) header[kMetadata][entry.key] = entry.value;
  // The widest elements first, so that all are aligned without the gaps that the format forbids.
  std::vector<Array> arrays = archive.arrays;
  std::ranges::sort(arrays, {},
                    [](const Array& array) { return std::pair(-array.storage.bytes, array.name); });
  std::string data;
  for (const Array& array : arrays) {
    const Type* type = std::ranges::find(kTypes, array.storage, &Type::storage);
    if (type == std::end(kTypes)) throw Error("safetensors cannot hold " + array.storage.name());
    const std::size_t start = data.size();
    data += array.bytes().text();
    header[array.name] = {
        {"dtype", type->name}, {"shape", array.shape}, {"data_offsets", {start, data.size()}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  std::string file;
  for (unsigned i = 0; i < kLengthBytes; ++i) file += static_cast<char>(text.size() >> (8 * i));
  return file + text + data;
}

}  // namespace attnfuzz::recording
