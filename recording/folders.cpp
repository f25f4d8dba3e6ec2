#include "recording/folders.hpp"

#include <algorithm>
#include <set>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "recording/operations.hpp"
#include "support/field.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::recording {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;
using Manifest = std::map<std::string, std::vector<Entry>>;

/// Files with these extensions often hold a single array, which takes the file's name.
constexpr std::string_view kOneArrayExtensions = ".npy .pt .pth .pkl .pickle";
/// Files with these extensions hold tensors too. attnfuzz cannot read most of them, and reports that rather
/// than skipping them silently.
constexpr std::string_view kTensorExtensions =
    ".safetensors .npz .ckpt .bin .raw .dat .dump .h5 .hdf5 .mat .gguf .onnx .pb .msgpack .joblib .dill "
    ".parquet .arrow .zip .tar .gz .tgz .bz2 .xz .zst .lz4 .7z";
/// attnfuzz writes these itself.
constexpr std::string_view kOwnFiles = "README.md attnfuzz-export.json report.html result.json summary.md";

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// Lists a folder in sorted order, without .git and the attribute files of macOS.
Paths entries_of(const fs::path& folder) {
  Paths entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name != ".git" && name != ".DS_Store" && !name.starts_with("._")) entries.push_back(folder / name);
  }
  if (error) reject("cannot list {}: {}", folder.string(), error.message());
  std::ranges::sort(entries);
  return entries;
}

bool may_hold_tensors(const fs::path& file) {
  const std::string extension = extension_of(file);
  if (is_among(extension, kOneArrayExtensions) || is_among(extension, kTensorExtensions)) return true;
  if (std::error_code ignored; fs::is_other(file, ignored)) return false;
  try {
    return looks_like_recording(map_file(file).text());
  } catch (const Error&) {
    return true;  // The error is reported when the file is read as a recording.
  }
}

/// Whether the file holds only part of a call, as q.npy and mask.pt do. If the folder has a file for a call's
/// key input, such as Q, then every file without a key input of its own is a part too.
bool is_part(const fs::path& file, bool beside_key_input = false) {
  const bool may_be_one = is_among(extension_of(file), kOneArrayExtensions);
  if (!may_be_one && !beside_key_input) return false;
  try {
    const Archive archive = read_any(map_file(file), file.stem());
    return (may_be_one && archive.arrays.size() <= 1) ||
           (beside_key_input && std::ranges::none_of(archive.arrays, starts_call, &Array::name));
  } catch (const Error&) {
    return extension_of(file) == ".npy";
  }
}

std::string case_name(const fs::path& path) { return is_folder(path) ? path.filename() : path.stem(); }

Manifest read_manifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  std::error_code ignored;
  Manifest manifest;
  if (!fs::exists(path, ignored)) return manifest;
  const std::string text = read_file(path);
  in_context(path, [&] {
    const auto document = parse_json(text);
    const Field root(*document, "");
    if (root.at("version").integer(1, INT_MAX) > kManifestVersion)
      root.at("version").refuse("is newer than this release reads; upgrade attnfuzz");
    const Field cases = root.at("cases");
    for (std::size_t i = 0; i < cases.size(); ++i)
      manifest[cases.at(i).at("name").as<std::string>()] = parse_metadata(cases.at(i).at("options").text());
  });
  return manifest;
}

/// The entries of one folder, with its manifest and its files of outputs.
struct FolderListing {
  explicit FolderListing(const fs::path& folder)
      : entries(entries_of(folder)), manifest(read_manifest(folder)) {
    for (const fs::path& entry : entries) {
      if (!companion_word(entry).empty() && !is_folder(entry) && may_hold_tensors(entry))
        companions[entry.stem().stem()].push_back(entry);
    }
  }

  /// Describes an entry as a recording, with its files of outputs and its options from the manifest.
  Source source(const fs::path& path) const {
    Source source{.path = path, .from_exported_folder = manifest.contains(case_name(path))};
    if (const auto found = companions.find(case_name(path)); found != companions.end())
      source.companions = found->second;
    if (const auto found = manifest.find(case_name(path)); found != manifest.end())
      source.exported_metadata = found->second;
    return source;
  }

  Paths entries;
  Manifest manifest;
  std::map<std::string, Paths> companions;
};

class Search {
 public:
  explicit Search(const Flags& flags) {
    for (const auto* names : {&flags.outputs, &flags.lses}) {
      for (const std::string& name : *names) {
        if (std::error_code ignored; fs::is_regular_file(name, ignored)) is_new(name);
      }
    }
  }

  /// `own` is the recording that the folder itself forms if it holds single-array files.
  void add_folder(Source own) {
    // A link can lead back to a folder that has been searched.
    if (!is_new(own.path)) return;
    const FolderListing listing(own.path);
    const std::size_t before = sources.found.size();
    std::set<fs::path> taken;
    Paths parts;
    Paths others;
    const bool has_key_input = std::ranges::any_of(
        listing.entries, [](const fs::path& entry) { return starts_call(entry.stem()) && is_part(entry); });
    for (const fs::path& entry : listing.entries) {
      if (is_folder(entry)) {
        add_folder(listing.source(entry));
      } else if (!may_hold_tensors(entry)) {
        others.push_back(entry);
      } else if (is_part(entry, has_key_input)) {
        parts.push_back(entry);
      } else {
        sources.found.push_back(listing.source(entry));
        taken.insert(fs::path(entry).replace_extension(".json"));
      }
    }
    Manifest unseen = listing.manifest;
    for (const Source& source : std::span(sources.found).subspan(before)) {
      taken.insert(source.companions.begin(), source.companions.end());
      if (source.path.parent_path() == own.path) unseen.erase(case_name(source.path));
    }
    for (const auto& [name, options] : unseen) {
      sources.missing[own.path].push_back(name);
      if (const auto left = listing.companions.find(name); left != listing.companions.end())
        taken.insert(left->second.begin(), left->second.end());
    }
    const auto is_taken = [&](const fs::path& file) { return taken.contains(file) || is_seen(file); };
    const auto ours =
        std::remove_if(sources.found.begin() + static_cast<std::ptrdiff_t>(before), sources.found.end(),
                       [&](const Source& one) { return !is_folder(one.path) && is_taken(one.path); });
    sources.found.erase(ours, sources.found.end());
    std::erase_if(parts, is_taken);
    std::erase_if(others, is_taken);
    add_own(std::move(own), parts, others);
  }

  bool is_seen(const fs::path& path) const {
    std::error_code ignored;
    return seen_.contains(fs::canonical(path, ignored));
  }

  Sources sources;

 private:
  void add_own(Source own, Paths parts, const Paths& others) {
    const bool is_recording = !parts.empty();
    for (const fs::path& file : others) {
      if (is_recording && extension_of(file) == ".json") {
        parts.push_back(file);
      } else if (!is_among(file.filename().string(), kOwnFiles)) {
        sources.passed_over.push_back(file);
      }
    }
    if (!is_recording) return;
    own.companions.insert(own.companions.begin(), parts.begin(), parts.end());
    sources.found.push_back(std::move(own));
  }

  bool is_new(const fs::path& path) { return seen_.insert(fs::canonical(path)).second; }

  std::set<fs::path> seen_;  ///< The folders that have been searched, and the files that are outputs.
};

/// The folder is listed only if possible, because a file can be readable in a folder that is not.
Source named_source(const fs::path& path) {
  std::error_code ignored;
  const fs::directory_iterator first(path.has_parent_path() ? path.parent_path() : ".", ignored);
  Source source =
      first != fs::directory_iterator() ? FolderListing(path.parent_path()).source(path) : Source{path};
  source.from_exported_folder = false;
  return source;
}

}  // namespace

Sources find_recordings(const std::vector<std::string>& paths, const Flags& flags) {
  Search search(flags);
  std::vector<Source>& found = search.sources.found;
  std::optional<std::size_t> loose;
  for (const std::string& argument : paths) {
    std::error_code error;
    if (!fs::exists(argument, error))
      reject("cannot read {}: {}", argument, error ? error.message() : "No such file or directory");
    fs::path path = argument;
    if (!path.has_filename()) path = path.parent_path();
    if (is_folder(path)) {
      const std::size_t before = found.size();
      const bool searched = search.is_seen(path);
      search.add_folder(named_source(path));
      if (found.size() == before && !searched)
        throw Error(argument + ": holds no .safetensors, .npz, .npy, .pt or .pkl file");
    } else if (!is_part(path)) {
      found.push_back(named_source(path));
    } else if (loose) {
      found[*loose].companions.push_back(path);
    } else {
      loose = found.size();
      found.push_back({.path = path, .is_loose = true});
    }
  }
  return std::move(search.sources);
}

}  // namespace attnfuzz::recording
