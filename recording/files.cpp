#include "recording/files.hpp"

#include <algorithm>

#include "recording/gradient_names.hpp"
#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::recording {
namespace {

namespace fs = std::filesystem;

void add_metadata_file(const fs::path& path, Archive& archive) {
  // Skip the file to which this run is printing, as in `judge DIR --json > DIR/result.json`.
  if (std::error_code ignored; fs::equivalent(path, "/dev/stdout", ignored)) return;
  const std::string text = read_file(path);
  const std::vector<Entry> entries = in_context(path.filename(), [&] { return parse_metadata(text); });
  const auto is_ours = [](const Entry& entry) {
    return entry.key == "format" && entry.value.starts_with("attnfuzz-");
  };
  if (std::ranges::none_of(entries, is_ours))
    archive.metadata.insert(archive.metadata.end(), entries.begin(), entries.end());
}

bool are_identical(const Array& a, const Array& b) {
  const auto data = [](const Array& array) {
    return array.packed().bytes().part(0, array.count() * array.storage.bytes);
  };
  return a.storage == b.storage && a.shape == b.shape && data(a).text() == data(b).text();
}

/// A file of outputs, such as x.out.npz, may repeat the inputs. An input whose name also sounds like an
/// output's, such as a_lse, must be an exact copy.
void add_file(const fs::path& path, Archive& archive) {
  if (extension_of(path) == ".json") return add_metadata_file(path, archive);
  const std::string word = companion_word(path);
  Archive more = in_context(
      path.filename(), [&] { return read_any(map_file(path), word.empty() ? path.stem().string() : word); });
  for (Array& array : more.arrays) {
    if (const Array* earlier = archive.find(array.name); earlier == nullptr) {
      archive.arrays.push_back(std::move(array));
    } else if (word.empty() || ((is_result_name(array.name) || primal_named(array.name)) &&
                                !are_identical(*earlier, array))) {
      reject("{}: has a second array named {}", path.filename().string(), excerpt(array.name));
    }
  }
  archive.metadata.insert(archive.metadata.end(), more.metadata.begin(), more.metadata.end());
}

}  // namespace

std::string extension_of(const fs::path& path) { return plain_word(path.extension().string()); }

std::string companion_word(const fs::path& path) {
  const std::string extension = path.stem().extension().string();
  const std::string word = extension.empty() ? "" : extension.substr(1);
  return is_result_name(word) || primal_named(word) ||
                 is_spelled(word, "grads gradients max_logits final_state")
             ? word
             : "";
}

void add_result_file(const std::string& path, Role role, Archive& archive) {
  const Archive file = read_any(map_file(path), path);
  for (Array array : file.arrays) {
    const std::optional<Role> own = file.arrays.size() == 1 ? role : role_named(leaf_of(array.name));
    if (own != role && own != Role::lse) continue;
    array.name = own == role ? path : path + "_lse";
    if (archive.find(array.name) != nullptr) reject("has several arrays that could be {}", name_of(*own));
    archive.arrays.push_back(std::move(array));
  }
  if (archive.find(path) == nullptr) reject("has no array named {}", name_of(role));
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
    if (!archive.has_name(is_same)) archive.metadata.push_back(entry);
  }
  return archive;
}

}  // namespace attnfuzz::recording
