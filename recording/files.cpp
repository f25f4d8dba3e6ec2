#include "recording/files.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "problem/field.hpp"
#include "problem/text_file.hpp"
#include "recording/formats.hpp"
#include "recording/merge.hpp"
#include "recording/metadata.hpp"

namespace attnfuzz::recording {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;
using Manifest = std::map<std::string, std::vector<Entry>>;

bool ends_in(const fs::path& path, std::string_view extension) {
  return plain_word(path.extension().string()) == extension;
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool holds_arrays(const fs::path& path) { return ends_in(path, ".safetensors") || ends_in(path, ".npz"); }

/// Sorted, and without hidden files.
Paths entries_of(const fs::path& folder) {
  Paths entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end; entry != end;
       entry.increment(error)) {
    if (!entry->path().filename().string().starts_with('.'))
      entries.push_back(folder / entry->path().filename());
  }
  if (error) throw Error(fmt::format("cannot list {}: {}", folder.string(), error.message()));
  std::ranges::sort(entries);
  return entries;
}

bool holds_npy_files(const fs::path& folder) {
  return std::ranges::any_of(entries_of(folder),
                             [](const fs::path& entry) { return ends_in(entry, ".npy"); });
}

/// "out" for x.out.npy, and nothing for a name with any other word than an output's in that place.
std::string companion_word(const fs::path& path) {
  const std::string word = path.stem().extension().string();
  const bool fits =
      !word.empty() && (holds_arrays(path) || ends_in(path, ".npy")) && is_result_name(word.substr(1));
  return fits ? word.substr(1) : "";
}

std::string case_name(const fs::path& path) { return is_folder(path) ? path.filename() : path.stem(); }

Manifest read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  std::error_code ignored;
  Manifest manifest;
  if (!fs::exists(path, ignored)) return manifest;
  const std::string text = read_file(path);
  try {
    const auto document = parse_json(text);
    const Field root(*document, "");
    if (root.at("version").integer(1, INT_MAX) > kManifestVersion)
      root.at("version").refuse("is newer than this release reads; upgrade attnfuzz");
    const Field cases = root.at("cases");
    for (std::size_t i = 0; i < cases.size(); ++i)
      manifest[cases.at(i).at("name").as<std::string>()] = parse_metadata(cases.at(i).at("options").text());
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
  return manifest;
}

/// What lies in one folder.
class Listing {
 public:
  explicit Listing(const fs::path& folder)
      : folder_(folder), entries_(entries_of(folder)), manifest_(read_manifest(folder)) {
    for (const fs::path& entry : entries_) {
      if (!companion_word(entry).empty()) companions_[entry.stem().stem()].push_back(entry);
    }
  }

  Source source(const fs::path& path) const {
    Source source{path};
    if (const auto found = companions_.find(case_name(path)); found != companions_.end())
      source.companions = found->second;
    if (const auto found = manifest_.find(case_name(path)); found != manifest_.end())
      source.exported_metadata = found->second;
    return source;
  }

  bool is_one_recording() const {
    return std::ranges::any_of(entries_, [](const fs::path& entry) {
      return ends_in(entry, ".npy") &&
             (is_query_name(entry.stem().string()) || is_first_parts_lse(entry.stem().string()));
    });
  }

  void add_recordings(Sources& sources) const {
    Manifest unseen = manifest_;
    std::vector<Source> found;
    Paths taken;
    for (const fs::path& entry : entries_) {
      if (!(is_folder(entry) ? holds_npy_files(entry) : holds_arrays(entry))) continue;
      Source& added = found.emplace_back(source(entry));
      added.from_exported_folder = manifest_.contains(case_name(entry));
      taken.insert(taken.end(), added.companions.begin(), added.companions.end());
      unseen.erase(case_name(entry));
    }
    std::ranges::sort(taken);
    for (Source& one : found) {
      if (!std::ranges::binary_search(taken, one.path)) sources.found.push_back(std::move(one));
    }
    for (const auto& [name, options] : unseen) sources.missing[folder_].push_back(name);
  }

 private:
  fs::path folder_;
  Paths entries_;
  Manifest manifest_;
  std::map<std::string, Paths> companions_;
};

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
  const std::string word = companion_word(path);
  Archive more;
  try {
    more = read_any(map_file(path), word.empty() ? path.stem().string() : word);
  } catch (const Pickled& pickled) {
    throw pickled.within(path.filename());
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

Archive read_any(const Bytes& file, const std::string& name) {
  const std::string_view text = file.text();
  if (text.empty()) throw Error("is empty");
  // A safetensors file starts with a length, which can look like anything else.
  if (text.size() > 8 && text[8] == '{' && text.substr(5, 3) == std::string_view("\0\0\0", 3))
    return read_safetensors(file);
  if (text.starts_with("PK")) return read_npz(file);
  if (text.starts_with(kNpyMagic)) {
    Archive archive;
    add_npy(name, file, file.size, [file] { return file; }, archive);
    return archive;
  }
  if (text.size() > 8 && text[8] == '{') return read_safetensors(file);
  if (text.size() <= 8) throw Error(fmt::format("is cut short: it has only {} bytes", text.size()));
  if (text[0] == '\x80' && text[1] >= 2 && text[1] <= 5) {
    // torch.save's older format starts with a pickle of this number.
    const bool by_torch = text.substr(2).starts_with("\x8a\x0al\xfc\x9c");
    throw Pickled("is a pickle", by_torch ? Pickled::Maker::torch_save : Pickled::Maker::numpy,
                  text.substr(0, kNpyStartBytes));
  }
  if (text.starts_with("version https://git-lfs")) throw Error("is a pointer of Git LFS; run git lfs pull");
  throw Error("is not a safetensors, .npz or .npy file; a saved case goes to `attnfuzz replay`");
}

void add_result_file(const std::string& path, Role role, Archive& archive) {
  const Archive file = read_any(map_file(path), path);
  for (Array array : file.arrays) {
    const std::optional<Role> own = file.arrays.size() == 1 ? role : role_named(array.name);
    if (own != role && own != Role::lse) continue;
    array.name = own == role ? path : path + "_lse";
    if (archive.find(array.name) != nullptr)
      throw Error(fmt::format("has several arrays that could be {}", name_of(*own)));
    archive.arrays.push_back(std::move(array));
  }
  if (archive.find(path) == nullptr) throw Error(fmt::format("has no array named {}", name_of(role)));
}

Sources find_recordings(const std::vector<std::string>& paths) {
  Sources sources;
  std::optional<std::size_t> loose;
  for (const std::string& given : paths) {
    std::error_code error;
    if (!fs::exists(given, error))
      throw Error(
          fmt::format("cannot read {}: {}", given, error ? error.message() : "No such file or directory"));
    fs::path path = given;
    if (!path.has_filename()) path = path.parent_path();
    if (!is_folder(path) && ends_in(path, ".npy")) {
      if (loose) {
        sources.found[*loose].companions.push_back(path);
      } else {
        loose = sources.found.size();
        sources.found.push_back({path});
      }
      continue;
    }
    if (is_folder(path)) {
      const Listing inside(path);
      const std::size_t before = sources.found.size();
      if (!inside.is_one_recording()) inside.add_recordings(sources);
      if (sources.found.size() > before) continue;
      if (!holds_npy_files(path)) throw Error(given + ": holds no .safetensors, .npz or .npy file");
    }
    // A file can be readable in a folder that is not.
    const bool listable = fs::directory_iterator(path.has_parent_path() ? path.parent_path() : ".", error) !=
                          fs::directory_iterator();
    sources.found.push_back(listable ? Listing(path.parent_path()).source(path) : Source{path});
  }
  return sources;
}

Archive read_recording(const Source& source) {
  Archive archive;
  if (is_folder(source.path)) {
    for (const fs::path& entry : entries_of(source.path)) {
      if (ends_in(entry, ".npy")) add_file(entry, archive);
      if (ends_in(entry, ".json")) add_metadata_file(entry, archive);
    }
  } else {
    archive = read_any(map_file(source.path), source.path.stem());
    std::error_code ignored;
    const fs::path beside = fs::path(source.path).replace_extension(".json");
    if (fs::is_regular_file(beside, ignored)) add_metadata_file(beside, archive);
  }
  for (const fs::path& companion : source.companions) add_file(companion, archive);
  for (const Entry& entry : source.exported_metadata) {
    if (archive.find(entry.key) == nullptr &&
        std::ranges::count(archive.metadata, entry.key, &Entry::key) == 0)
      archive.metadata.push_back(entry);
  }
  return archive;
}

}  // namespace attnfuzz::recording
