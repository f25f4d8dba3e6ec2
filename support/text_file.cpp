#include "support/text_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

[[noreturn]] void fail(const char* action, const fs::path& path, int error) {
  throw Error(fmt::format("cannot {} {}: {}", action, path.string(), std::strerror(error)));
}

void append_utf8(std::string& text, char32_t code) {
  const int tail = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr std::array<unsigned, 4> kLead{0x00, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLead[tail] | (code >> (6 * tail)));
  for (int i = tail; i-- > 0;) text += static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3fU));
}

std::string from_utf16(std::string_view bytes, bool little_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    const auto byte = [&](bool second) { return static_cast<unsigned char>(bytes[at + (second ? 1 : 0)]); };
    return byte(little_endian) * 256U + byte(!little_endian);
  };
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10U == 0x36 && at + 3 < bytes.size() && unit(at + 2) >> 10U == 0x37) {
      at += 2;
      code = 0x10000 + ((code & 0x3ffU) << 10U) + (unit(at) & 0x3ffU);
    }
    append_utf8(text, code);
  }
  return text;
}

std::string as_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) return std::string(bytes.substr(3));
  if (bytes.starts_with("\xff\xfe")) return from_utf16(bytes.substr(2), true);
  if (bytes.starts_with("\xfe\xff")) return from_utf16(bytes.substr(2), false);
  // Without a mark, UTF-16 shows by the zero byte of its first, ASCII, character.
  if (bytes.size() >= 2 && (bytes[0] == 0) != (bytes[1] == 0)) return from_utf16(bytes, bytes[1] == 0);
  return std::string(bytes);
}

/// Reports and the docs show files in Markdown's fences, which get copied along. Lines keep their numbers.
void blank_fence(std::string& text) {
  constexpr const char* kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string::npos || text.compare(first, 3, "```") != 0) return;
  const std::size_t body = text.find('\n', first);
  const std::size_t last = text.rfind('\n', text.find_last_not_of(kSpace));
  if (last == std::string::npos || last < body ||
      text.find_first_not_of("` \t\r\n", last) != std::string::npos)
    return;
  text.erase(last + 1).erase(first, body - first);
}

/// A file in `folder` that no other thread or process uses, removed again on destruction.
class Draft {
 public:
  Draft(const fs::path& folder, std::string_view text) {
    static std::atomic<int> count;
    // Machines that share a folder can have processes of the same id.
    static const unsigned token = std::random_device{}();
    path_ = folder / fmt::format(".draft-{}-{:x}-{}", getpid(), token, count++);
    const File file(std::fopen(path_.c_str(), "wbe"));
    if (file && std::fwrite(text.data(), 1, text.size(), file.get()) == text.size() &&
        std::fflush(file.get()) == 0)
      return;
    const int error = errno;
    unlink(path_.c_str());
    fail("write in", folder, error);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { unlink(path_.c_str()); }

  /// False if `target` exists.
  bool publish(const fs::path& target) const {
    int result = renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target.c_str(), RENAME_NOREPLACE);
    // NFS and some other file systems lack that flag.
    if (result != 0 && errno != EEXIST) result = link(path_.c_str(), target.c_str());
    if (result != 0 && errno != EEXIST) fail("write", target, errno);
    return result == 0;
  }

  void replace(const fs::path& target) const {
    if (std::rename(path_.c_str(), target.c_str()) != 0) fail("write", target, errno);
  }

 private:
  fs::path path_;
};

bool holds(const fs::path& path, std::string_view text) {
  std::error_code error;
  return fs::file_size(path, error) == text.size() && text.size() <= kMaxTextBytes && read_file(path) == text;
}

}  // namespace

std::string read_file(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail("read", path, errno);
  std::string bytes;
  std::array<char, 1U << 16U> block{};
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    bytes.append(block.data(), count);
    if (bytes.size() > kMaxTextBytes) {
      throw Error(fmt::format("{}: is larger than the limit of {} MiB", path.string(), kMaxTextBytes >> 20U));
    }
  }
  if (std::ferror(file.get()) != 0) fail("read", path, errno);
  return bytes;
}

std::string decode_text(std::string_view bytes) {
  std::string text = as_utf8(bytes);
  for (std::size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  blank_fence(text);
  return text;
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("create the folder", folder, error.value());
  const Draft probe(folder, "");
}

fs::path write_new_file(const fs::path& path, std::string_view text) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  prepare_folder(folder);
  const Draft draft(folder, text);
  fs::path target = path;
  for (int n = 2; !draft.publish(target) && !holds(target, text); ++n) {
    target.replace_filename(fmt::format("{}-{}{}", path.stem().string(), n, path.extension().string()));
  }
  return target;
}

void replace_file(const fs::path& path, std::string_view text) {
  Draft(path.has_parent_path() ? path.parent_path() : ".", text).replace(path);
}

std::string read_start(const fs::path& path, std::size_t bytes) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail("read", path, errno);
  std::string start(bytes, 0);
  start.resize(std::fread(start.data(), 1, bytes, file.get()));
  return start;
}

}  // namespace attnfuzz
