// A zip file of .npy files. Those that are stored as they are stay where they lie in the mapping.
#include <fmt/core.h>
#include <minizip/unzip.h>
#include <minizip/zip.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "recording/formats.hpp"
#include "recording/metadata.hpp"

namespace attnfuzz::recording {
namespace {

/// Deflate cannot shrink anything by more.
constexpr std::uint64_t kMostRatio = 1032;
/// A larger member that is stored as it is goes unchecked, since most of a cache may never be read.
constexpr std::int64_t kMostCheckedBytes = std::int64_t{1} << 28;

/// What the library takes for a file.
struct Stream {
  std::string_view bytes;
  std::string written;
  std::uint64_t at = 0;

  zlib_filefunc64_def functions() {
    static constexpr auto self = [](voidpf stream) -> Stream& { return *static_cast<Stream*>(stream); };
    return {
        [](voidpf stream, const void*, int) { return stream; },
        [](voidpf stream, voidpf, void* target, uLong size) -> uLong {
          return self(stream).read(static_cast<char*>(target), size);
        },
        [](voidpf stream, voidpf, const void* source, uLong size) -> uLong {
          return self(stream).write(static_cast<const char*>(source), size);
        },
        [](voidpf stream, voidpf) -> ZPOS64_T { return self(stream).at; },
        [](voidpf stream, voidpf, ZPOS64_T offset, int origin) { return self(stream).seek(offset, origin); },
        [](voidpf, voidpf) { return 0; },
        [](voidpf, voidpf) { return 0; },
        this};
  }

  std::size_t read(char* target, std::size_t size) {
    const std::size_t count = bytes.copy(target, size, at);
    at += count;
    return count;
  }
  std::size_t write(const char* source, std::size_t size) {
    bytes = written.replace(at, size, source, size);
    at += size;
    return size;
  }
  long seek(std::uint64_t offset, int origin) {
    offset += origin == ZLIB_FILEFUNC_SEEK_CUR ? at : origin == ZLIB_FILEFUNC_SEEK_END ? bytes.size() : 0;
    if (offset > bytes.size()) return -1;
    at = offset;
    return 0;
  }
};

struct Member {
  std::string name;
  unz64_file_pos place{};
  std::int64_t size = 0;
  bool compressed = false;
};

class Unzipper {
 public:
  explicit Unzipper(Bytes file) : file_(std::move(file)), stream_{file_.text()} {
    zlib_filefunc64_def functions = stream_.functions();
    zip_ = unzOpen2_64("", &functions);
    if (zip_ == nullptr) throw Error("is cut short or damaged: it starts as a zip file, but lacks the index");
  }
  Unzipper(const Unzipper&) = delete;
  Unzipper& operator=(const Unzipper&) = delete;
  ~Unzipper() { unzClose(zip_); }

  std::vector<Member> members() {
    std::vector<Member> all;
    for (int status = unzGoToFirstFile(zip_); status != UNZ_END_OF_LIST_OF_FILE;
         status = unzGoToNextFile(zip_)) {
      unz_file_info64 info{};
      std::array<char, 1024> name{};
      if (status != UNZ_OK || unzGetCurrentFileInfo64(zip_, &info, name.data(), name.size() - 1, nullptr, 0,
                                                      nullptr, 0) != UNZ_OK)
        throw Error("is cut short or damaged: the index of the zip file cannot be read");
      Member member{
          name.data(), {}, static_cast<std::int64_t>(info.uncompressed_size), info.compression_method != 0};
      const auto refuse = [&](const char* why) { throw Error(excerpt(member.name) + ": " + why); };
      if ((info.flag & 1U) != 0) refuse("is encrypted");
      if (member.compressed && info.compression_method != Z_DEFLATED)
        refuse("is compressed by another method than deflate");
      if (info.compressed_size > static_cast<std::uint64_t>(file_.size) ||
          info.uncompressed_size > info.compressed_size * (member.compressed ? kMostRatio : 1))
        refuse("is said to be larger than the file could hold");
      unzGetFilePos64(zip_, &member.place);
      all.push_back(std::move(member));
      if (all.size() > Archive::kMostArrays)
        throw Error(fmt::format("has more than the limit of {} members", Archive::kMostArrays));
    }
    return all;
  }

  /// The first `size` bytes.
  Bytes read(const Member& member, std::int64_t size) {
    constexpr std::int64_t kStep = 1 << 24;
    if (unzGoToFilePos64(zip_, &member.place) != UNZ_OK || unzOpenCurrentFile(zip_) != UNZ_OK)
      throw Error("is cut short or damaged");
    if (!member.compressed) return stored(member, size);
    const Scratch inflated(size);
    for (std::int64_t done = 0; done < size;) {
      const int count = unzReadCurrentFile(zip_, inflated.data() + done, std::min(size - done, kStep));
      if (count <= 0) throw Error("is damaged, and cannot be inflated");
      done += count;
    }
    if (unzCloseCurrentFile(zip_) != UNZ_OK) throw Error(kWrongChecksum);
    return inflated.bytes();
  }

 private:
  static constexpr const char* kWrongChecksum = "is damaged: its checksum is wrong";

  Bytes stored(const Member& member, std::int64_t size) {
    const std::uint64_t start = unzGetCurrentFileZStreamPos64(zip_);
    if (start > static_cast<std::uint64_t>(file_.size - member.size)) throw Error("is cut short");
    Bytes bytes = file_.part(static_cast<std::int64_t>(start), size);
    unz_file_info64 info{};
    unzGetCurrentFileInfo64(zip_, &info, nullptr, 0, nullptr, 0, nullptr, 0);
    if (size == member.size && size <= kMostCheckedBytes &&
        crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), size) != info.crc)
      throw Error(kWrongChecksum);
    return bytes;
  }

  Bytes file_;
  Stream stream_;
  unzFile zip_;
};

void add_member(const std::shared_ptr<Unzipper>& zip, const Member& member, Archive& archive) {
  const std::filesystem::path path = member.name;
  // What macOS adds when it zips a folder.
  if (path.filename().string().starts_with("._")) return;
  if (path.filename() == "data.pkl")
    throw Pickled("was written by torch.save, which pickles", Pickled::Maker::torch_save, "");
  const auto load = [zip, member] {
    try {
      return zip->read(member, member.size);
    } catch (const Error& error) {
      throw Error(excerpt(member.name) + ": " + error.what());
    }
  };
  try {
    if (path.extension() == ".npy") {
      add_npy(path.stem(), zip->read(member, std::min(member.size, kNpyStartBytes)), member.size, load,
              archive);
    } else if (path.extension() == ".json") {
      const Bytes text = zip->read(member, std::min(member.size, kNpyStartBytes));
      std::ranges::move(parse_metadata(text.text()), std::back_inserter(archive.metadata));
    }
  } catch (const Pickled& pickled) {
    throw pickled.within(excerpt(member.name));
  } catch (const Error& error) {
    throw Error(excerpt(member.name) + ": " + error.what());
  }
}

}  // namespace

Archive read_npz(const Bytes& file) {
  const auto zip = std::make_shared<Unzipper>(file);
  Archive archive;
  for (const Member& member : zip->members()) add_member(zip, member, archive);
  return archive;
}

std::string npz_bytes(const Archive& archive, bool compressed) {
  Stream stream;
  zlib_filefunc64_def functions = stream.functions();
  std::vector<std::pair<std::string, std::string>> members;
  members.reserve(archive.arrays.size() + archive.metadata.size());
  for (const Array& array : archive.arrays) members.emplace_back(array.name, npy_bytes(array));
  for (const Entry& entry : archive.metadata) members.emplace_back(entry.key, npy_bytes(entry.value));
  const zipFile zip = zipOpen2_64("", APPEND_STATUS_CREATE, nullptr, &functions);
  bool written = true;
  for (const auto& [name, bytes] : members) {
    const zip_fileinfo info{.tmz_date = {.tm_mday = 1, .tm_year = 1980}};
    written = written && bytes.size() < UINT32_MAX &&
              zipOpenNewFileInZip(zip, (name + ".npy").c_str(), &info, nullptr, 0, nullptr, 0, nullptr,
                                  compressed ? Z_DEFLATED : 0, compressed ? Z_BEST_SPEED : 0) == ZIP_OK &&
              zipWriteInFileInZip(zip, bytes.data(), bytes.size()) == ZIP_OK;
  }
  if (zipClose(zip, nullptr) != ZIP_OK || !written) throw Error("cannot make the zip file");
  return std::move(stream.written);
}

}  // namespace attnfuzz::recording
