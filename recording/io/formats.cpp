// Detects a file's format from its first bytes.
#include "recording/io/formats.hpp"

#include "recording/io/metadata.hpp"
#include "recording/io/pickle.hpp"

namespace attnfuzz::recording {
namespace {

/// A safetensors file starts with the length of its header, whose low bytes can look like the magic number of
/// another format. So this checks that the high bytes are zero and that a JSON object follows.
bool is_safetensors(std::string_view start) {
  const std::size_t first = start.find_first_not_of(" \t\r\n", 8);
  return first != std::string_view::npos && start[first] == '{' &&
         start.substr(5, 3) == std::string_view("\0\0\0", 3);
}

/// When macOS zips a folder, it adds files of attributes whose names start with "._".
bool is_resource_fork(const ZipMember& member) { return leaf_of(member.name).starts_with("._"); }

void add_member(const ZipMember& member, Archive& archive) {
  std::filesystem::path path = member.name;
  const std::string extension = path.extension();
  const Bytes start = member.read(std::min(member.size, kNpyStartBytes));
  if (extension == ".npy") {
    const auto load = [member] { return member.read_whole(); };
    add_npy(path.replace_extension(), true, start, member.size, load, archive);
  } else if (extension == ".json") {
    for (const Entry& entry : parse_metadata(start.text()))
      archive.metadata.push_back({path_to(path.parent_path(), entry.key), entry.value});
  } else if (looks_like_recording(start.text())) {
    throw Error("may be a recording of its own; unzip the file, and judge the folder");
  }
}

/// Reads a torch.save file, or else an .npz file, which is a zip file of .npy files.
Archive read_zip(const Bytes& file, const std::string& name) {
  std::vector<ZipMember> members = zip_members(file, Archive::kMostArrays);
  std::erase_if(members, is_resource_fork);
  // torch.save puts everything in one folder, with a version beside the pickle.
  const auto pickle =
      std::ranges::find(members, "data.pkl", [](const auto& one) { return leaf_of(one.name); });
  if (pickle != members.end()) {
    const std::string folder = pickle->name.substr(0, pickle->name.rfind('/') + 1);
    const auto is_inside = [&](const ZipMember& one) { return one.name.starts_with(folder); };
    if (std::ranges::all_of(members, is_inside) &&
        std::ranges::count(members, folder + "version", &ZipMember::name) > 0)
      return read_torch_zip(std::move(members), folder, name);
  }
  Archive archive;
  for (const ZipMember& member : members)
    in_context(excerpt(member.name), [&] { add_member(member, archive); });
  return archive;
}

}  // namespace

bool looks_like_recording(std::string_view start) {
  return is_safetensors(start) || start.starts_with("PK\3\4") || start.starts_with(kNpyMagic) ||
         is_pickle(start);
}

Archive read_any(const Bytes& file, const std::string& name) {
  const std::string_view text = file.text();
  if (text.empty()) throw Error("is empty");
  if (is_safetensors(text)) return read_safetensors(file);
  if (text.starts_with("PK")) return read_zip(file, name);
  Archive archive;
  if (text.starts_with(kNpyMagic)) add_npy(name, false, file, file.size, [file] { return file; }, archive);
  if (is_pickle(text)) add_pickles(file, name, false, archive);
  if (looks_like_recording(text)) return archive;
  if (text.size() <= 8) reject("is cut short: it has only {} bytes", text.size());
  if (text[8] == '{') return read_safetensors(file);
  if (text.starts_with("version https://git-lfs"))
    throw Error("is a Git LFS pointer, not the data; run git lfs pull");
  throw Error(
      "is not a safetensors, .npz, .npy or torch.save file, or a pickle of protocol 2 or later; a saved case "
      "goes to `attnfuzz replay`");
}

}  // namespace attnfuzz::recording
