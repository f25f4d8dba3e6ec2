// A zip file of .npy files.
#include <algorithm>

#include "recording/formats.hpp"
#include "recording/metadata.hpp"
#include "recording/zip.hpp"

namespace attnfuzz::recording {
namespace {

void add_member(const ZipMember& member, Archive& archive) {
  const std::filesystem::path path = member.name;
  // What macOS adds when it zips a folder.
  if (path.filename().string().starts_with("._")) return;
  if (path.filename() == "data.pkl")
    throw Pickled("was written by torch.save, which pickles", Pickled::Maker::torch_save, "");
  const auto load = [member] {
    try {
      return member.read(member.size);
    } catch (const Error& error) {
      throw Error(excerpt(member.name) + ": " + error.what());
    }
  };
  const auto start = [&] { return member.read(std::min(member.size, kNpyStartBytes)); };
  try {
    if (path.extension() == ".npy") add_npy(path.stem(), start(), member.size, load, archive);
    if (path.extension() == ".json")
      std::ranges::move(parse_metadata(start().text()), std::back_inserter(archive.metadata));
  } catch (const Pickled& pickled) {
    throw pickled.within(excerpt(member.name));
  } catch (const Error& error) {
    throw Error(excerpt(member.name) + ": " + error.what());
  }
}

}  // namespace

Archive read_npz(const Bytes& file) {
  Archive archive;
  for (const ZipMember& member : zip_members(file, Archive::kMostArrays)) add_member(member, archive);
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
