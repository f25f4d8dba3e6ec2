#include "recording/files.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::recording {
namespace {

namespace fs = std::filesystem;

void add_metadata_file(const fs::path& path, Archive& archive) {
  // As in `judge DIR --json > DIR/result.json`.
  if (std::error_code ignored; fs::equivalent(path, "/dev/stdout", ignored)) return;
  const std::string text = read_file(path);
  try {
    const std::vector<Entry> entries = parse_metadata(text);
    const auto is_ours = [](const Entry& entry) {
      return entry.key == "format" && entry.value.starts_with("attnfuzz-");
    };
    if (std::ranges::none_of(entries, is_ours))
      archive.metadata.insert(archive.metadata.end(), entries.begin(), entries.end());
  } catch (const Error& error) {
    throw Error(path.filename().string() + ": " + error.what());
  }
}

/// A file with an output may repeat the inputs too.
void add_file(const fs::path& path, Archive& archive) {
  if (extension_of(path) == ".json") return add_metadata_file(path, archive);
  const std::string word = companion_word(path);
  Archive more;
  try {
    more = read_any(map_file(path), word.empty() ? path.stem().string() : word);
  } catch (const Error& error) {
    throw Error(path.filename().string() + ": " + error.what());
  }
  for (Array& array : more.arrays) {
    if (archive.find(array.name) == nullptr) {
      archive.arrays.push_back(std::move(array));
    } else if (word.empty() || is_result_name(array.name)) {
      throw Error(
          fmt::format("{}: has a second array named {}", path.filename().string(), excerpt(array.name)));
    }
  }
  archive.metadata.insert(archive.metadata.end(), more.metadata.begin(), more.metadata.end());
}

}  // namespace

std::string extension_of(const fs::path& path) { return plain_word(path.extension().string()); }

std::string companion_word(const fs::path& path) {
  const std::string word = path.stem().extension().string();
  return !word.empty() && is_result_name(word.substr(1)) ? word.substr(1) : "";
}

void add_result_file(const std::string& path, Role role, Archive& archive) {
  const Archive file = read_any(map_file(path), path);
  for (Array array : file.arrays) {
    const std::optional<Role> own = file.arrays.size() == 1 ? role : role_named(leaf_of(array.name));
    if (own != role && own != Role::lse) continue;
    array.name = own == role ? path : path + "_lse";
    if (archive.find(array.name) != nullptr)
      throw Error(fmt::format("has several arrays that could be {}", name_of(*own)));
    archive.arrays.push_back(std::move(array));
  }
  if (archive.find(path) == nullptr) throw Error(fmt::format("has no array named {}", name_of(role)));
}

Archive read_recording(const Source& source) {
  Archive archive;
  if (std::error_code ignored; !fs::is_directory(source.path, ignored)) {
    archive = read_any(map_file(source.path), source.path.stem());
    const fs::path beside = fs::path(source.path).replace_extension(".json");
    if (fs::is_regular_file(beside, ignored)) add_metadata_file(beside, archive);
  }
  for (const fs::path& companion : source.companions) add_file(companion, archive);
  for (const Entry& entry : source.exported_metadata) {
    const auto is_same = [&](const std::string& name) { return leaf_of(name) == entry.key; };
    if (std::ranges::none_of(archive.arrays, is_same, &Array::name) &&
        std::ranges::none_of(archive.metadata, is_same, &Entry::key))
      archive.metadata.push_back(entry);
  }
  return archive;
}

}  // namespace attnfuzz::recording
