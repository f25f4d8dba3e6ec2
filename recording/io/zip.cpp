#include "recording/io/zip.hpp"

#define ZLIB_CONST
#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <new>

#include "recording/io/array.hpp"
#include "support/error.hpp"

namespace attnfuzz::recording {
namespace {

constexpr std::string_view kMemberMark = "PK\3\4";
constexpr std::string_view kEntryMark = "PK\1\2";
constexpr std::string_view kEndMark = "PK\5\6";
constexpr std::string_view kWideEndMark = "PK\6\6";
constexpr std::string_view kLocatorMark = "PK\6\7";

/// A size or an offset that is in the entry's extra field instead.
constexpr std::uint64_t kElsewhere = 0xffffffff;
/// Deflate cannot shrink anything by more.
constexpr std::uint64_t kMostRatio = 1032;
/// A larger member that is not deflated goes unchecked, since most of a cache may never be read.
constexpr std::int64_t kMostCheckedBytes = std::int64_t{1} << 28;
/// For zlib: a window of 2^15 bytes, and no header.
constexpr int kRawDeflate = -15;

[[noreturn]] void refuse_index() {
  throw Error("is cut short or damaged: the index of the zip file cannot be read");
}

/// Reads fields one after another.
class Cursor {
 public:
  explicit Cursor(Bytes bytes, std::uint64_t from = 0) : rest_(std::move(bytes)) { take(from); }

  bool at_end() const { return rest_.size == 0; }
  Bytes take(std::uint64_t count) {
    if (count > static_cast<std::uint64_t>(rest_.size)) refuse_index();
    const auto size = static_cast<std::int64_t>(count);
    return std::exchange(rest_, rest_.part(size, rest_.size - size)).part(0, size);
  }
  std::uint64_t number(int bytes) { return read_unsigned(take(bytes).data(), bytes); }
  /// Passes the mark, and so many bytes after it.
  Cursor& after(std::string_view mark, int skipped) {
    if (take(mark.size()).text() != mark) refuse_index();
    take(skipped);
    return *this;
  }

 private:
  Bytes rest_;
};

/// The number of entries, and where they start.
std::pair<std::uint64_t, std::uint64_t> find_index(const Bytes& file) {
  constexpr std::int64_t kMostEndBytes = 22 + 0xffff;
  constexpr std::size_t kLocatorBytes = 20;
  const std::size_t tail = std::max<std::int64_t>(file.size - kMostEndBytes, 0);
  const std::size_t found = file.text().substr(tail).rfind(kEndMark);
  if (found == std::string_view::npos) refuse_index();
  const std::size_t end = tail + found;
  Cursor record(file, end);
  std::uint64_t entries = record.after(kEndMark, 6).number(2);
  record.take(4);
  std::uint64_t start = record.number(4);
  record.take(record.number(2));
  if (end >= kLocatorBytes && file.text().substr(end - kLocatorBytes).starts_with(kLocatorMark)) {
    Cursor wide(file, Cursor(file, end - kLocatorBytes).after(kLocatorMark, 4).number(8));
    entries = wide.after(kWideEndMark, 28).number(8);
    wide.take(8);
    start = wide.number(8);
  }
  return {entries, start};
}

ZipMember read_entry(const Bytes& file, Cursor& index) {
  const std::uint64_t flags = index.after(kEntryMark, 4).number(2);
  const std::uint64_t method = index.number(2);
  index.take(4);
  const std::uint32_t checksum = index.number(4);
  std::uint64_t packed_size = index.number(4);
  std::uint64_t size = index.number(4);
  const std::uint64_t name_size = index.number(2);
  const std::uint64_t extra_size = index.number(2);
  const std::uint64_t comment_size = index.number(2);
  index.take(8);
  std::uint64_t offset = index.number(4);
  const std::string name(index.take(name_size).text());
  for (Cursor extras(index.take(extra_size)); !extras.at_end();) {
    const bool has_wide_fields = extras.number(2) == 1;
    Cursor extra(extras.take(extras.number(2)));
    for (std::uint64_t* field : {&size, &packed_size, &offset}) {
      if (has_wide_fields && *field == kElsewhere) *field = extra.number(8);
    }
  }
  index.take(comment_size);

  Cursor member(file, offset);
  const std::uint64_t own_name_size = member.after(kMemberMark, 22).number(2);
  member.take(own_name_size + member.number(2));
  const Bytes packed = member.take(packed_size);
  const auto refuse = [&](const char* why) { throw Error(excerpt(name) + ": " + why); };
  if ((flags & 1U) != 0) refuse("is encrypted");
  if (method != 0 && method != Z_DEFLATED) refuse("is compressed by another method than deflate");
  if (size > packed_size * (method == 0 ? 1 : kMostRatio))
    refuse("is said to be larger than the file could hold");
  return {name, packed, static_cast<std::int64_t>(size), method != 0, checksum};
}

std::uint32_t checksum_of(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

Bytes inflated(const Bytes& packed, std::int64_t count) {
  constexpr std::int64_t kStep = 1 << 30;
  const Scratch target(count);
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(packed.data()),
                  .next_out = reinterpret_cast<Bytef*>(target.data())};
  if (inflateInit2(&stream, kRawDeflate) != Z_OK) throw std::bad_alloc();
  const auto missing = [&] { return count - static_cast<std::int64_t>(stream.total_out); };
  for (int status = Z_OK; status == Z_OK && missing() > 0; status = inflate(&stream, Z_NO_FLUSH)) {
    stream.avail_in = std::min(packed.size - static_cast<std::int64_t>(stream.total_in), kStep);
    stream.avail_out = std::min(missing(), kStep);
  }
  const bool complete = missing() == 0;
  inflateEnd(&stream);
  if (!complete) throw Error("is damaged, and cannot be inflated");
  return target.bytes();
}

std::string deflate_all(const std::string& bytes) {
  z_stream stream{};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kRawDeflate, MAX_MEM_LEVEL - 1, Z_DEFAULT_STRATEGY) !=
      Z_OK)
    throw std::bad_alloc();
  std::string packed(deflateBound(&stream, bytes.size()), 0);
  stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string field(std::uint64_t number, int bytes) {
  if (number >> (8 * bytes) != 0) throw Error("is too large for an .npz file");
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(number >> (8 * i));
  return text;
}

}  // namespace

Bytes ZipMember::read(std::int64_t count) const {
  Bytes bytes = deflated ? inflated(packed, count) : packed.part(0, count);
  if (count == size && (deflated || size <= kMostCheckedBytes) && checksum_of(bytes.text()) != checksum)
    throw Error("is damaged: its checksum is wrong");
  return bytes;
}

Bytes ZipMember::read_whole() const {
  try {
    return read(size);
  } catch (const Error& error) {
    throw Error(excerpt(name) + ": " + error.what());
  }
}

std::vector<ZipMember> zip_members(const Bytes& file, std::size_t most) {
  const auto [entries, start] = find_index(file);
  if (entries > most) throw Error(fmt::format("has more than the limit of {} members", most));
  Cursor index(file, start);
  std::vector<ZipMember> members;
  while (members.size() < entries) members.push_back(read_entry(file, index));
  return members;
}

std::string zip_bytes(const std::vector<std::pair<std::string, std::string>>& members, bool deflated) {
  constexpr int kVersion = 20;
  constexpr int kFirstDay = 0x21;
  std::string file;
  std::string index;
  for (const auto& [name, bytes] : members) {
    const std::string packed = deflated ? deflate_all(bytes) : bytes;
    const std::string common = field(kVersion, 2) + field(0, 2) + field(deflated ? Z_DEFLATED : 0, 2) +
                               field(0, 2) + field(kFirstDay, 2) + field(checksum_of(bytes), 4) +
                               field(packed.size(), 4) + field(bytes.size(), 4) + field(name.size(), 2) +
                               field(0, 2);
    index.append(kEntryMark)
        .append(field(kVersion, 2))
        .append(common)
        .append(10, 0)
        .append(field(file.size(), 4))
        .append(name);
    file.append(kMemberMark).append(common).append(name).append(packed);
  }
  const std::string counts =
      field(members.size(), 2) + field(members.size(), 2) + field(index.size(), 4) + field(file.size(), 4);
  return file.append(index).append(kEndMark).append(4, 0).append(counts).append(2, 0);
}

}  // namespace attnfuzz::recording
