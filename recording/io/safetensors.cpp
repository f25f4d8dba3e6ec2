// A safetensors file has eight bytes with the length of a JSON header, the header, then the tensors.

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/field.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

constexpr std::int64_t kLengthBytes = 8;
/// The header is limited because parsed JSON takes many times the memory of its text.
constexpr std::uint64_t kMostJsonBytes = 1 << 22;
constexpr const char* kMetadata = "__metadata__";

Array read_tensor(const std::string& name, const Field& field, const Bytes& data) {
  const auto type_name = field.at("dtype").as<std::string>();
  const auto shape = field.at("shape").as<Shape>();
  const auto offsets = field.at("data_offsets").as<Shape>();
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0])
    field.at("data_offsets").refuse("must be a start and an end");
  if (offsets[1] > data.size) {
    reject("is cut short: {} ends at byte {} of the data, but there are only {}", excerpt(name),
           with_commas(offsets[1]), with_commas(data.size));
  }
  const Storage storage = storage_named(&StorageType::safetensors, type_name);
  // An unknown type is not an error, because the format keeps gaining types and this tensor may be unused.
  return {name, storage, shape, data.part(offsets[0], storage.bytes == 0 ? 0 : offsets[1] - offsets[0])};
}

/// The format forbids tensors to share bytes. An output that overlaps an input cannot be what a kernel wrote.
void rule_out_overlaps(const std::vector<Array>& arrays) {
  std::multimap<const std::byte*, const Array*> by_start;
  const auto size_of = [](const Array& array) { return array.count() * array.storage.bytes; };
  for (const Array& array : arrays) {
    if (size_of(array) > 0) by_start.emplace(array.bytes().data(), &array);
  }
  const Array* before = nullptr;
  for (const auto& [start, array] : by_start) {
    if (before != nullptr && start < before->bytes().data() + size_of(*before))
      reject("is damaged: the bytes of {} and {} overlap", excerpt(before->name), excerpt(array->name));
    before = array;
  }
}

}  // namespace

Archive read_safetensors(const Bytes& file) {
  const std::uint64_t length = read_unsigned(file.data(), kLengthBytes);
  if (length > static_cast<std::uint64_t>(file.size - kLengthBytes))
    reject("is cut short: its header takes {} bytes, but the file has {}", length, file.size);
  if (length > kMostJsonBytes) reject("its header is past the limit of {} MiB", kMostJsonBytes >> 20U);
  const std::string_view text = file.text().substr(kLengthBytes, length);
  const Bytes data = file.from(kLengthBytes + std::ssize(text));
  const auto header = in_context("its header", [&] { return parse_json(text); });
  // parse_json() allows for files that people edit, but this format requires strict JSON.
  if (!nlohmann::json::accept(text))
    throw Error("its header has a comment or a trailing comma, which safetensors forbids");
  if (!header->is_object()) throw Error("its header is not a JSON object");
  Archive archive;
  for (auto member = header->begin(); member != header->end(); ++member) {
    if (member.key() != kMetadata) {
      archive.arrays.push_back(read_tensor(member.key(), Field(*member, excerpt(member.key())), data));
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
  // Writing the widest types first keeps every tensor aligned without padding, which the format forbids.
  std::vector<Array> arrays = archive.arrays;
  std::ranges::sort(arrays, {},
                    [](const Array& array) { return std::pair(-array.storage.bytes, array.name); });
  std::string data;
  for (const Array& array : arrays) {
    const auto type = std::ranges::find(storage_types(), array.storage, &StorageType::storage);
    if (type == storage_types().end() || type->safetensors.empty())
      throw Error("safetensors cannot hold " + array.storage.name());
    const std::size_t start = data.size();
    data += array.bytes().text();
    header[array.name] = {
        {"dtype", type->safetensors}, {"shape", array.shape}, {"data_offsets", {start, data.size()}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  std::string file;
  for (unsigned i = 0; i < kLengthBytes; ++i) file += static_cast<char>(text.size() >> (8 * i));
  return file + text + data;
}

}  // namespace attnfuzz::recording
