#include "driver/suite/saved_cases.hpp"

#include <cctype>

#include "driver/files.hpp"
#include "support/field.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

/// A case is recognised by its extension or, because editors may add their own, by how it starts.
bool may_be_case(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (extension == ".json" || extension == ".jsonc") return true;
  constexpr std::size_t kStart = 512;
  std::string start = fs::is_regular_file(path) ? read_start(path, kStart) : "";
  // Dropping NUL and non-ASCII bytes finds a case in UTF-16 too, so that it is refused and not ignored.
  std::erase_if(start, [](char c) { return c == 0 || static_cast<unsigned char>(c) >= 0x80; });
  return start.find(kCaseFormat) != std::string::npos &&
         start.find_first_not_of(" \t\r\n") == start.find_first_of("{/");
}

bool is_dump(const fs::path& path) {
  const fs::path extension = path.extension();
  return (extension == ".safetensors" || extension == ".npz" || extension == ".npy") && !may_be_case(path);
}

/// A run's result.json is often in the same folder as its cases, and is not an error there.
bool is_result(const fs::path& path) {
  try {
    const auto document = parse_json(read_file(path));
    return Field(*document, "").at("format").as<std::string>() == "attnfuzz-result";
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::vector<SavedCase> load_cases(std::span<const std::string> paths, EmptyFolders empty) {
  std::vector<SavedCase> cases;
  for (const std::string& path : paths) {
    if (std::error_code ignored; !fs::is_directory(path, ignored)) {
      if (is_dump(path)) throw Error(path + ": is not a saved case; use `attnfuzz judge` for dumped tensors");
      cases.push_back({path, load_case(path)});
      continue;
    }
    const std::size_t before = cases.size();
    for (const fs::path& file : files_below(path, may_be_case)) {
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
