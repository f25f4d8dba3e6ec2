#include "harness/device/gpu_code.hpp"

#include <elf.h>

#include <cstdint>
#include <fstream>
#include <string_view>

namespace attnfuzz {
namespace {

struct FatBinaryHeader {
  static constexpr std::uint32_t kMagic = 0xba55ed50;

  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_bytes;
  std::uint64_t payload_bytes;
};

template <class T>
T read_at(std::ifstream& file, std::uint64_t offset) {
  T value{};
  file.seekg(static_cast<std::streamoff>(offset)).read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

/// Returns a header of size 0 if the file has no such section.
Elf64_Shdr section_named(std::ifstream& file, std::string_view wanted) {
  const auto header = read_at<Elf64_Ehdr>(file, 0);
  if (std::string_view(reinterpret_cast<const char*>(header.e_ident), SELFMAG) != ELFMAG) return {};
  const auto section = [&](std::uint64_t index) {
    return read_at<Elf64_Shdr>(file, header.e_shoff + index * header.e_shentsize);
  };
  const std::uint64_t names = section(header.e_shstrndx).sh_offset;
  for (std::uint64_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr found = section(index);
    std::string name;
    std::getline(file.seekg(static_cast<std::streamoff>(names + found.sh_name)), name, '\0');
    if (name == wanted) return found;
  }
  return {};
}

}  // namespace

std::vector<std::string> fat_binaries_in(const std::string& library) {
  std::ifstream file(library, std::ios::binary);
  const Elf64_Shdr section = section_named(file, ".nv_fatbin");
  std::vector<std::string> found;
  // The linker puts them end to end, each aligned to 8 bytes or more.
  for (std::uint64_t at = 0; file && at + sizeof(FatBinaryHeader) <= section.sh_size;) {
    const auto header = read_at<FatBinaryHeader>(file, section.sh_offset + at);
    const std::uint64_t bytes = header.header_bytes + header.payload_bytes;
    if (header.magic != FatBinaryHeader::kMagic || bytes == 0 || bytes > section.sh_size - at) {
      at += 8;
      continue;
    }
    file.seekg(static_cast<std::streamoff>(section.sh_offset + at))
        .read(found.emplace_back(bytes, '\0').data(), static_cast<std::streamsize>(bytes));
    at += (bytes + 7) / 8 * 8;
  }
  return found;
}

}  // namespace attnfuzz
