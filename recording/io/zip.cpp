#include "recording/io/zip.hpp"

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "recording/io/errors.hpp"

namespace attnfuzz::recording {
namespace {

using ZipSource = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using ZipArchive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using ZipFile = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

constexpr const char* kBadIndex = "is cut short or damaged: the index of the zip file cannot be read";
/// Deflate cannot compress by a larger factor than this.
constexpr std::uint64_t kMostRatio = 1032;
/// A larger uncompressed member is not checksummed, because most of a KV cache may never be read.
constexpr std::int64_t kMostCheckedBytes = std::int64_t{1} << 28;

/// Opens a zip file in memory. The source stays valid even after the archive has been closed.
std::pair<ZipSource, ZipArchive> open_zip(const Bytes& file, int flags) {
  zip_error_t error{};
  ZipSource source(zip_source_buffer_create(file.data(), file.size, 0, &error), zip_source_free);
  ZipArchive archive(source ? zip_open_from_source(source.get(), flags, &error) : nullptr, zip_discard);
  if (!archive) throw Error(kBadIndex);
  zip_source_keep(source.get());
  return {std::move(source), std::move(archive)};
}

/// Finds an uncompressed member within the file. libzip has no call for a member's offset, so this reads two
/// bytes, one at a time, and watches the position of the source. If the position does not follow the reads,
/// nothing is returned, and the member is copied instead.
std::optional<Bytes> locate(const ZipMember& member, zip_source_t* source, const Bytes& file) {
  const ZipFile opened(zip_fopen_index(member.archive.get(), member.index, 0), zip_fclose);
  char byte = 0;
  if (!opened || member.size < 2 || zip_fread(opened.get(), &byte, 1) != 1) return std::nullopt;
  const std::int64_t start = zip_source_tell(source) - 1;
  if (zip_fread(opened.get(), &byte, 1) != 1 || zip_source_tell(source) != start + 2) return std::nullopt;
  if (member.size > file.size - start) throw Error(kBadIndex);
  return file.part(start, member.size);
}

Bytes extract(const ZipMember& member, std::int64_t count) {
  // zlib counts the bytes of one call in 32 bits.
  constexpr std::int64_t kStep = 1 << 30;
  const Scratch target(count);
  const ZipFile opened(zip_fopen_index(member.archive.get(), member.index, 0), zip_fclose);
  for (std::int64_t done = 0; done < count; done += kStep) {
    const std::int64_t wanted = std::min(count - done, kStep);
    if (!opened || zip_fread(opened.get(), target.data() + done, wanted) != wanted)
      throw Error("is damaged, and cannot be decompressed");
  }
  return target.bytes();
}

}  // namespace

Bytes ZipMember::read(std::int64_t count) const {
  Bytes bytes = mapped ? mapped->part(0, count) : extract(*this, count);
  if (count == size && checksum &&
      crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), size) != *checksum)
    throw Error("is damaged: its checksum is wrong");
  return bytes;
}

Bytes ZipMember::read_whole() const {
  return in_context(excerpt(name), [&] { return read(size); });
}

std::vector<ZipMember> zip_members(const Bytes& file, std::int64_t most) {
  auto [source, opened] = open_zip(file, ZIP_RDONLY);
  // The deleter holds a copy of `file`, which keeps the bytes alive for as long as libzip may read them.
  const std::shared_ptr<zip_t> archive(opened.release(), [file](zip_t* done) { zip_discard(done); });
  const std::int64_t count = zip_get_num_entries(archive.get(), 0);
  check_limit(count, most, "members");
  std::vector<ZipMember> members;
  for (std::int64_t index = 0; index < count; ++index) {
    zip_stat_t entry{};
    if (zip_stat_index(archive.get(), index, ZIP_FL_ENC_RAW, &entry) != 0 ||
        std::cmp_greater(entry.comp_size, file.size))
      throw Error(kBadIndex);
    const std::string name = excerpt(entry.name);
    const bool deflated = entry.comp_method != ZIP_CM_STORE;
    if (entry.encryption_method != ZIP_EM_NONE) refuse(name, "is encrypted");
    if (deflated && entry.comp_method != ZIP_CM_DEFLATE)
      refuse(name, "is compressed by a method other than deflate");
    if (entry.size > entry.comp_size * (deflated ? kMostRatio : 1))
      refuse(name, "is said to be larger than the file could hold");
    ZipMember member{entry.name, static_cast<std::int64_t>(entry.size), deflated, {}, {}, archive, index};
    if (deflated || member.size <= kMostCheckedBytes) member.checksum = entry.crc;
    if (!deflated) member.mapped = locate(member, source.get(), file);
    members.push_back(std::move(member));
  }
  return members;
}

std::string zip_bytes(const std::vector<std::pair<std::string, std::string>>& members, bool deflated) {
  constexpr int kFirstOfJanuary1980 = 0x21;
  // libzip writes nothing for an empty archive, which by the format is just an end record.
  if (members.empty()) return "PK\5\6" + std::string(18, 0);
  const auto require = [](bool succeeded) {
    if (!succeeded) throw Error("libzip could not write an .npz file");
  };
  auto [target, archive] = open_zip({}, ZIP_TRUNCATE);
  for (const auto& [name, bytes] : members) {
    zip_source_t* content = zip_source_buffer(archive.get(), bytes.data(), bytes.size(), 0);
    const std::int64_t index = zip_file_add(archive.get(), name.c_str(), content, 0);
    if (index < 0) zip_source_free(content);
    require(index >= 0 && zip_file_set_dostime(archive.get(), index, 0, kFirstOfJanuary1980, 0) == 0);
    require(zip_set_file_compression(archive.get(), index, deflated ? ZIP_CM_DEFLATE : ZIP_CM_STORE,
                                     Z_BEST_SPEED) == 0);
  }
  require(zip_close(archive.get()) == 0);
  std::ignore = archive.release();  // zip_close() has freed it.
  zip_stat_t written{};
  require(zip_source_stat(target.get(), &written) == 0 && zip_source_open(target.get()) == 0);
  std::string file(written.size, 0);
  require(zip_source_read(target.get(), file.data(), file.size()) == std::ssize(file));
  return file;
}

}  // namespace attnfuzz::recording
