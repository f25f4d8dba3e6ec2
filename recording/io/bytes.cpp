#include "recording/io/bytes.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "recording/io/errors.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

constexpr std::int64_t kMostHeapBytes = std::int64_t{1} << 26;

class Descriptor {
 public:
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  const int number;
};

std::shared_ptr<std::byte> map(const Descriptor& file, std::int64_t size, int protection) {
  void* start = mmap(nullptr, size, protection, MAP_SHARED, file.number, 0);
  if (start == MAP_FAILED) reject("cannot map {}: {}", counted(size, "byte"), std::strerror(errno));
  return {static_cast<std::byte*>(start), [size](std::byte* mapped) { munmap(mapped, size); }};
}

std::shared_ptr<std::byte> map_scratch_file(std::int64_t size) {
  // /var/tmp is preferred, because /tmp is often held in memory.
  const char* chosen = std::getenv("TMPDIR");
  const char* usual = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
  const std::string folder = chosen != nullptr && *chosen != 0 ? chosen : usual;
  std::string name = folder + "/attnfuzz-XXXXXX";
  const Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  int error = errno;
  if (file.number >= 0) {
    unlink(name.c_str());
    struct statvfs disk{};
    const bool full =
        fstatvfs(file.number, &disk) == 0 && disk.f_bavail * disk.f_frsize < static_cast<std::uint64_t>(size);
    // The space is reserved first, because writing to a mapping on a full disk raises SIGBUS.
    error = full ? ENOSPC : posix_fallocate(file.number, 0, size);
  }
  if (error != 0) {
    reject("cannot keep a working copy of {} in {}: {}; TMPDIR can name another folder",
           counted(size, "byte"), folder, std::strerror(error));
  }
  return map(file, size, PROT_READ | PROT_WRITE);
}

}  // namespace

Bytes map_file(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0) reject("cannot be read: {}", std::strerror(errno));
  if (!S_ISREG(status.st_mode)) throw Error("is not an ordinary file, so it cannot be mapped");
  if (status.st_size == 0) return {};
  return {map(file, status.st_size, PROT_READ), status.st_size};
}

Bytes copy_of(std::string_view text) {
  const Scratch copy(std::ssize(text));
  std::copy(text.begin(), text.end(), reinterpret_cast<char*>(copy.data()));
  return copy.bytes();
}

Scratch::Scratch(std::int64_t size) : size_(size) {
  if (size > kMostBytes) reject("needs a working copy past the limit of {} GiB", kMostBytes >> 30);
  if (size > kMostHeapBytes) {
    start_ = map_scratch_file(size);
  } else {
    const auto block = std::make_shared<std::byte[]>(size);
    start_ = {block, block.get()};
  }
}

}  // namespace attnfuzz::recording
