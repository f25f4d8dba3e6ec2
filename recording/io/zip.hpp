// Reading and writing zip files with libzip. Both .npz and torch.save files are zip files.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "recording/io/bytes.hpp"

struct zip;

namespace attnfuzz::recording {

struct ZipMember {
  std::string name;
  std::int64_t size = 0;
  bool deflated = false;
  std::optional<std::uint32_t> checksum;  ///< If set, it is verified whenever the whole member is read.
  std::optional<Bytes> mapped;            ///< The bytes within the file, for an uncompressed member.
  std::shared_ptr<zip> archive;
  std::int64_t index = 0;

  /// Returns the first `count` bytes, where `count` is at most `size`. A mapped member is not copied.
  Bytes read(std::int64_t count) const;
  /// Returns all the bytes. An Error from this names the member.
  Bytes read_whole() const;
};

/// Throws an Error for a damaged index, a member that cannot be read, or more than `most` members.
std::vector<ZipMember> zip_members(const Bytes& file, std::int64_t most);

/// Builds a zip file from names and contents. The same members always give the same bytes.
std::string zip_bytes(const std::vector<std::pair<std::string, std::string>>& members, bool deflated);

}  // namespace attnfuzz::recording
