// The files that workers load, by which a resumed run knows whether the subject is still the same code.
#pragma once

#include <set>
#include <string>

namespace attnfuzz {

/// In the parent. While it lives, the workers that start append the paths of the files that they load, each
/// followed by a NUL, to the file that ATTNFUZZ_FILES_READ names. Create it before any thread.
class FilesRead {
 public:
  FilesRead();
  FilesRead(const FilesRead&) = delete;
  FilesRead& operator=(const FilesRead&) = delete;
  ~FilesRead();

  /// The paths that have been appended since the last call. Those below the working folder are relative.
  std::set<std::string> take();

 private:
  int file_;
  long taken_ = 0;
};

/// In a worker. Reports the shared libraries that were loaded after its construction.
class LibraryWatch {
 public:
  LibraryWatch();
  void report();

 private:
  std::set<std::string> seen_;
};

}  // namespace attnfuzz
