#include "driver/suite/saved_cases.hpp"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "problem/case.hpp"
#include "support/error.hpp"
#include "support/field.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

/// By its suffix or, since editors add their own, by its start.
bool may_be_case(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (extension == ".json" || extension == ".jsonc") return true;
  constexpr std::size_t kStart = 512;
  std::string start = fs::is_regular_file(path) ? read_start(path, kStart) : "";
  // Without these bytes, a case in any encoding is recognised, so that it is refused and not passed over.
  std::erase_if(start, [](char c) { return c == 0 || static_cast<unsigned char>(c) >= 0x80; });
  return start.find(kCaseFormat) != std::string::npos &&
         start.find_first_not_of(" \t\r\n") == start.find_first_of("{/");
}

bool is_dump(const fs::path& path) {
  const fs::path extension = path.extension();
  return (extension == ".safetensors" || extension == ".npz" || extension == ".npy") && !may_be_case(path);
}

/// People keep a run's result beside its cases.
bool is_result(const fs::path& path) {
  try {
    const auto document = parse_json(read_file(path));
    return Field(*document, "").at("format").as<std::string>() == "attnfuzz-result";
  } catch (const Error&) {
    return false;
  }
}

std::vector<fs::path> json_files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(folder, fs::directory_options::follow_directory_symlink);
       entry != fs::recursive_directory_iterator(); ++entry) {
    // Such as the ._ files that macOS leaves in archives.
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory() && may_be_case(entry->path())) {
      files.push_back(entry->path());
    }
  }
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace

std::vector<SavedCase> load_cases(std::span<const std::string> paths, EmptyFolders empty) {
  std::vector<SavedCase> cases;
  for (const std::string& path : paths) {
    if (std::error_code ignored; !fs::is_directory(path, ignored)) {
      if (is_dump(path)) throw Error(path + ": is no saved case; dumped tensors go to `attnfuzz judge`");
      cases.push_back({path, load_case(path)});
      continue;
    }
    const std::size_t before = cases.size();
    for (const fs::path& file : json_files_below(path)) {
      try {
        cases.push_back({file.string(), load_case(file)});
      } catch (const Error&) {
        if (!is_result(file)) throw;
      }
    }
    if (cases.size() == before && empty == EmptyFolders::refuse)
      throw Error(path + ": holds no cases (*.json)");
  }
  return cases;
}

}  // namespace attnfuzz
