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
#include <nlohmann/json.hpp>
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

/// A temporary file in `folder` that no other thread or process uses. The destructor removes it.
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

  /// Moves the file to `target`. Returns false if `target` already exists.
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
  std::string text(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0));
  bool is_text = text.find('\0') == std::string::npos;
  try {
    nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    is_text = false;
  }
  if (!is_text) throw Error("is not UTF-8 text; save it as UTF-8");
  for (std::size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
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
