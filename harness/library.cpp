#include "harness/library.hpp"

#include <dlfcn.h>
#include <elf.h>
#include <fmt/core.h>

#include <cerrno>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

constexpr std::uint32_t kOldestMinor = 1;

/// A library allocates its own subjects, so one of an earlier minor version ends before the later members.
/// The copy lasts as long as the library, which is never unloaded.
const AttnfuzzSubject* whole_copy(const AttnfuzzSubject& subject) {
  static std::deque<AttnfuzzSubject> copies;
  AttnfuzzSubject& copy = copies.emplace_back();
  std::memcpy(&copy, &subject, subject.abi_minor < 4 ? offsetof(AttnfuzzSubject, delta) : sizeof copy);
  return &copy;
}

/// The loader maps a truncated library without complaint, and dies of SIGBUS when it reads the missing part.
void check_file(const std::string& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  if (error) throw Error("cannot be read: " + error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error(fmt::format("cannot be read: {}", std::strerror(errno)));
  Elf64_Ehdr header{};
  file.read(reinterpret_cast<char*>(&header), sizeof header);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) throw Error("is not a shared library for Linux");
  if (header.e_ident[EI_CLASS] == ELFCLASS32) throw Error("is a 32-bit library");

  Elf64_Ehdr own{};
  std::ifstream("/proc/self/exe", std::ios::binary).read(reinterpret_cast<char*>(&own), sizeof own);
  if (file && own.e_machine != EM_NONE && header.e_machine != own.e_machine)
    throw Error("was built for another processor");

  // Linkers put the section headers last.
  std::uintmax_t needed = std::max<std::uintmax_t>(
      sizeof header, header.e_shoff + std::uintmax_t{header.e_shnum} * header.e_shentsize);
  file.seekg(static_cast<std::streamoff>(header.e_phoff));
  for (Elf64_Half i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    file.read(reinterpret_cast<char*>(&segment), sizeof segment);
    needed = std::max<std::uintmax_t>(needed, segment.p_offset + segment.p_filesz);
  }
  if (size < needed) throw Error(fmt::format("is truncated: it has {} bytes of {}", size, needed));
}

void check_version(const AttnfuzzSubject& subject) {
  if (subject.abi_major != ATTNFUZZ_ABI_MAJOR || subject.abi_minor < kOldestMinor ||
      subject.abi_minor > ATTNFUZZ_ABI_MINOR) {
    throw Error(
        fmt::format("was built for interface version {}.{}, but this attnfuzz has {}.{}; rebuild it with "
                    "this release's subject.h, and with abi_major and abi_minor set from its macros",
                    subject.abi_major, subject.abi_minor, ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR));
  }
}

void check_subject(const AttnfuzzSubject& subject, std::size_t index) {
  if (subject.name == nullptr || subject.name[0] == 0)
    throw Error(fmt::format("subject {} has no name", index));
  std::uint32_t device = 0;
  std::memcpy(&device, &subject.device, sizeof device);
  if (device != ATTNFUZZ_CPU && device != ATTNFUZZ_CUDA) {
    throw Error(fmt::format("the device of subject {} must be ATTNFUZZ_CPU or ATTNFUZZ_CUDA", subject.name));
  }
  const auto operations = operations_of(subject);
  if (operations.size() != 1)
    throw Error(fmt::format("subject {} must have exactly one of the functions run, split, merge and delta",
                            subject.name));
  if (!operations.front()->has_tensors && device != ATTNFUZZ_CPU)
    throw Error(fmt::format("{} is {}, so its device must be ATTNFUZZ_CPU", subject.name,
                            operations.front()->subject));
}

std::vector<LoadedSubject> load(const std::string& path) {
  check_file(path);
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Error(fmt::format("cannot be loaded: {}", dlerror()));
  auto* const entry = reinterpret_cast<decltype(&attnfuzz_subject)>(dlsym(library, "attnfuzz_subject"));
  if (entry == nullptr)
    throw Error("does not export attnfuzz_subject(), which <attnfuzz/subject.h> declares");
  auto* const seed =
      reinterpret_cast<decltype(&attnfuzz_seed_schedule)>(dlsym(library, "attnfuzz_seed_schedule"));
  auto* const tuned = reinterpret_cast<decltype(&attnfuzz_has_tuned)>(dlsym(library, "attnfuzz_has_tuned"));

  constexpr std::size_t kMost = 4096;
  std::vector<LoadedSubject> subjects;
  while (const AttnfuzzSubject* subject = entry(subjects.size())) {
    if (subjects.size() == kMost) throw Error("attnfuzz_subject() must return null after the last subject");
    check_version(*subject);
    subject = whole_copy(*subject);
    check_subject(*subject, subjects.size());
    subjects.push_back({subject, subject->device == ATTNFUZZ_CPU ? seed : nullptr});
    if (tuned != nullptr) subjects.back().has_tuned = [tuned] { return tuned() != 0; };
  }
  if (subjects.empty()) throw Error("holds no subjects: attnfuzz_subject(0) is null");
  return subjects;
}

}  // namespace

std::vector<LoadedSubject> load_subjects(const std::string& path) {
  try {
    return load(path);
  } catch (const Error& error) {
    refuse(path, error.what());
  }
}

}  // namespace attnfuzz
