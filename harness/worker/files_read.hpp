// Records the files that workers load, so that a resumed run can tell whether the subject has changed.
#pragma once

#include <set>
#include <string>

namespace attnfuzz {

/// This is for the parent. While it exists, new workers append the paths of the files that they load, each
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

/// This is for a worker. It reports the shared libraries that are loaded after its construction.
class LibraryWatch {
 public:
  LibraryWatch();
  void report();

 private:
  std::set<std::string> seen_;
};

}  // namespace attnfuzz
