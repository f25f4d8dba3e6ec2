#include "harness/worker/files_read.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

constexpr const char* kFilesVariable = "ATTNFUZZ_FILES_READ";

std::set<std::string> loaded_libraries() {
  std::set<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        static_cast<std::set<std::string>*>(found)->emplace(library->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

/// The GPU driver is left out, because a shard may be resumed on a machine with another one.
bool is_driver(const std::filesystem::path& library) {
  const std::string name = library.filename();
  return name.starts_with("libcuda.so") || name.starts_with("libnvidia-");
}

}  // namespace

FilesRead::FilesRead() : file_(memfd_create("attnfuzz-files-read", MFD_CLOEXEC)) {
  if (file_ < 0)
    throw Error(fmt::format("cannot make a list of the subject's files: {}", std::strerror(errno)));
  setenv(kFilesVariable, fmt::format("/proc/{}/fd/{}", getpid(), file_).c_str(), 1);
}

FilesRead::~FilesRead() {
  unsetenv(kFilesVariable);
  close(file_);
}

std::set<std::string> FilesRead::take() {
  namespace fs = std::filesystem;
  std::ifstream list(fmt::format("/proc/self/fd/{}", file_), std::ios::binary);
  list.seekg(taken_);
  const fs::path here = fs::current_path();
  std::set<std::string> paths;
  for (std::string path; std::getline(list, path, '\0') && !list.eof(); taken_ += std::ssize(path) + 1) {
    const fs::path whole = fs::path(path).lexically_normal();
    const fs::path relative = whole.lexically_relative(here);
    paths.insert(relative.empty() || *relative.begin() == ".." ? whole : relative);
  }
  return paths;
}

LibraryWatch::LibraryWatch() : seen_(loaded_libraries()) {}

void LibraryWatch::report() {
  const char* list = std::getenv(kFilesVariable);
  if (list == nullptr) return;
  std::string paths;
  for (const std::string& library : loaded_libraries()) {
    if (seen_.insert(library).second && !is_driver(library))
      paths += std::filesystem::absolute(library).string() + '\0';
  }
  if (paths.empty()) return;
  // A single write keeps the entries of several workers from interleaving.
  const int file = open(list, O_WRONLY | O_APPEND | O_CLOEXEC);
  const bool written = write(file, paths.data(), paths.size()) == std::ssize(paths);
  const int error = errno;
  close(file);
  if (!written) throw Error(fmt::format("cannot record the subject's libraries: {}", std::strerror(error)));
}

}  // namespace attnfuzz
