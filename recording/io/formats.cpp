// Tells a file's format from its first bytes.
#include "recording/io/formats.hpp"

#include <fmt/core.h>

#include "recording/io/pickle.hpp"

namespace attnfuzz::recording {
namespace {

/// JSON may start with white space.
bool has_json_after_length(std::string_view start) {
  const std::size_t first = start.find_first_not_of(" \t\r\n", 8);
  return first != std::string_view::npos && start[first] == '{';
}

/// A safetensors file starts with a length, whose lower bytes can look like any other format.
bool is_safetensors(std::string_view start) {
  return has_json_after_length(start) && start.substr(5, 3) == std::string_view("\0\0\0", 3);
}

}  // namespace

bool looks_like_recording(std::string_view start) {
  return is_safetensors(start) || start.starts_with("PK\3\4") || start.starts_with(kNpyMagic) ||
         is_pickle(start);
}

Archive read_any(const Bytes& file, const std::string& name) {
  const std::string_view text = file.text();
  Archive archive;
  if (text.empty()) throw Error("is empty");
  if (is_safetensors(text)) return read_safetensors(file);
  if (text.starts_with("PK")) return read_zip(file, name);
  if (text.starts_with(kNpyMagic)) {
    add_npy(name, false, file, file.size, [file] { return file; }, archive);
    return archive;
  }
  if (is_pickle(text)) {
    add_pickles(file, name, false, archive);
    return archive;
  }
  if (text.size() <= 8) throw Error(fmt::format("is cut short: it has only {} bytes", text.size()));
  if (text[8] == '{') return read_safetensors(file);
  if (text.starts_with("version https://git-lfs")) throw Error("is a pointer of Git LFS; run git lfs pull");
  throw Error(
      "is not a safetensors, .npz, .npy or torch.save file, or a pickle of protocol 2 or later; a saved case "
      "goes to `attnfuzz replay`");
}

}  // namespace attnfuzz::recording
