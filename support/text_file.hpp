#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace attnfuzz {

inline constexpr std::size_t kMaxTextBytes = std::size_t{64} << 20U;

/// The bytes of a file of at most kMaxTextBytes. Throws an Error that names the path and the cause.
std::string read_file(const std::filesystem::path& path);

/// Removes a byte-order mark and turns lone CRs into newlines. Throws an Error if the bytes are not UTF-8.
std::string decode_text(std::string_view bytes);

/// Creates the folder if it is missing, and throws an Error if no file can be made in it.
void prepare_folder(const std::filesystem::path& folder);

/// Writes `text` to `path` or, if a different file is there, to the first free name like `path-2`. Returns
/// the path used. A reader never sees a partial file.
std::filesystem::path write_new_file(const std::filesystem::path& path, std::string_view text);

/// Overwrites one of the program's own reports. A reader sees either the old file or the new one.
void replace_file(const std::filesystem::path& path, std::string_view text);

/// Up to `bytes` from the start of a file of any size.
std::string read_start(const std::filesystem::path& path, std::size_t bytes);

}  // namespace attnfuzz
