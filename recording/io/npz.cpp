// A zip file of .npy files.
#include <algorithm>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "recording/io/zip.hpp"

namespace attnfuzz::recording {
namespace {

/// macOS adds files whose names start so when it zips a folder.
bool is_resource_fork(const ZipMember& member) { return leaf_of(member.name).starts_with("._"); }

void add_member(const ZipMember& member, Archive& archive) {
  std::filesystem::path path = member.name;
  const std::string extension = path.extension();
  try {
    const Bytes start = member.read(std::min(member.size, kNpyStartBytes));
    if (extension == ".npy") {
      add_npy(
          path.replace_extension(), true, start, member.size, [member] { return member.read_whole(); },
          archive);
    } else if (extension == ".json") {
      for (const Entry& entry : parse_metadata(start.text()))
        archive.metadata.push_back({path_to(path.parent_path(), entry.key), entry.value});
    } else if (looks_like_recording(start.text())) {
      throw Error("may be a recording of its own; unzip the file, and judge the folder");
    }
  } catch (const Error& error) {
    throw Error(excerpt(member.name) + ": " + error.what());
  }
}

}  // namespace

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
      return read_torch_zip(members, *pickle, name);
  }
  Archive archive;
  for (const ZipMember& member : members) add_member(member, archive);
  return archive;
}

std::string npz_bytes(const Archive& archive, bool compressed) {
  std::vector<std::pair<std::string, std::string>> members;
  members.reserve(archive.arrays.size() + archive.metadata.size());
  for (const Array& array : archive.arrays) members.emplace_back(array.name + ".npy", npy_bytes(array));
  for (const Entry& entry : archive.metadata)
    members.emplace_back(entry.key + ".npy", npy_bytes(entry.value));
  return zip_bytes(members, compressed);
}

}  // namespace attnfuzz::recording
