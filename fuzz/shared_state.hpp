// The state that a fuzzing process shares with the command that started it. It is a mapped file, so counting
// is cheap and the last input survives a crash.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "problem/result/outcome.hpp"
#include "problem/result/scope.hpp"
#include "support/error.hpp"

namespace attnfuzz::fuzz {

/// A string of fixed capacity, which truncates longer text.
template <std::size_t kCapacity>
class FixedText {
 public:
  void set(std::string_view text) { size_ = text.copy(letters_.data(), kCapacity); }
  std::string get() const { return {letters_.data(), std::min(size_, kCapacity)}; }

 private:
  std::size_t size_;
  std::array<char, kCapacity> letters_;
};

/// The same data as Tested, but without pointers, so that it can be in shared memory.
class FixedTested {
 public:
  void add(const Tested& more) {
    dtypes_ = dtypes_ | more.dtypes;
    for (const auto& [qk, v] : more.head_sizes) {
      const auto known = std::span(head_sizes_).first(count_);
      if (count_ < head_sizes_.size() && std::ranges::count(known, std::array{qk, v}) == 0)
        head_sizes_[count_++] = {qk, v};
    }
    longest_ = {std::max(longest_[0], more.longest_q), std::max(longest_[1], more.longest_kv),
                std::max(longest_[2], more.largest_batch)};
  }
  Tested get() const {
    Tested tested{dtypes_, {}, longest_[0], longest_[1], longest_[2]};
    for (std::size_t i = 0; i < std::min(count_, head_sizes_.size()); ++i)
      tested.head_sizes.emplace(head_sizes_[i][0], head_sizes_[i][1]);
    return tested;
  }

 private:
  EnumSet<Dtype> dtypes_;
  std::size_t count_;
  std::array<std::array<int, 2>, 4096> head_sizes_;
  std::array<std::int64_t, 3> longest_;
};

/// `gave_up` means that an error ended the process which is not the fault of the code under test.
enum class FuzzPhase { idle, running, failed, gave_up, stopped };

/// This starts as all zeros. While the process runs, the command accesses only the atomic members.
struct SharedFuzzState {
  static constexpr std::size_t kMaxKinds = 64;
  static constexpr std::size_t kMaxInput = 1 << 16;

  struct Kind {
    FixedText<32> name;
    std::int64_t passed;
  };

  /// The command sets this. The process exits after this many executions.
  std::atomic<std::int64_t> limit;
  std::atomic<std::int64_t> executions;  ///< This includes the one that is running.
  std::atomic<std::int64_t> reached;

  FuzzPhase phase;
  Fault fault;
  int call;
  FixedText<4096> detail;  ///< Describes the failure, or why the process gave up.
  FixedText<kMaxInput> input;

  std::array<Kind, kMaxKinds> kinds;
  std::array<std::int64_t, names(Feature{}).size()> features;
  Tally tally;
  FixedTested tested;
  std::int64_t unjudged;
  FixedText<512> why_unjudged;
  std::int64_t too_large;
  std::int64_t unlike_vllm;
};

struct UnmapFuzzState {
  void operator()(SharedFuzzState* shared) const { munmap(shared, sizeof(SharedFuzzState)); }
};
using MappedFuzzState = std::unique_ptr<SharedFuzzState, UnmapFuzzState>;

/// Creates the file if it is not there.
inline MappedFuzzState map_shared_state(const std::string& path) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  // Allocate the space now, so that a full disk gives an error here and not a SIGBUS later.
  int error = file < 0 ? errno : posix_fallocate(file, 0, sizeof(SharedFuzzState));
  void* memory = error == 0
                     ? mmap(nullptr, sizeof(SharedFuzzState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  if (error == 0 && memory == MAP_FAILED) error = errno;
  if (file >= 0) close(file);
  if (error != 0) throw Error("cannot map " + path + ": " + std::strerror(error));
  return MappedFuzzState(static_cast<SharedFuzzState*>(memory));
}

}  // namespace attnfuzz::fuzz
