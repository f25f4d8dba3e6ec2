// As much of PKWARE's zip format as .npz and torch.save files use, with the 64-bit sizes that NumPy needs
// past 2 GiB. Debian 12's minizip misreads those.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "recording/io/bytes.hpp"

namespace attnfuzz::recording {

struct ZipMember {
  std::string name;
  Bytes packed;  ///< As it lies in the file.
  std::int64_t size = 0;
  bool deflated = false;
  std::uint32_t checksum = 0;

  /// The first `count` bytes, of at most `size`. Those of a member that is not deflated stay where they lie.
  Bytes read(std::int64_t count) const;
  /// All of the bytes. An Error from this names the member.
  Bytes read_whole() const;
};

/// Throws an Error for a damaged index, or more than `most` members.
std::vector<ZipMember> zip_members(const Bytes& file, std::size_t most);

/// From names and contents, of less than 4 GiB in all.
std::string zip_bytes(const std::vector<std::pair<std::string, std::string>>& members, bool deflated);

}  // namespace attnfuzz::recording
