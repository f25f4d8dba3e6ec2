// The memory and the queue of work of the processor that a subject runs on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "problem/result/outcome.hpp"
#include "problem/tensor/layout.hpp"

namespace attnfuzz {

/// The unit in which memory is mapped.
inline constexpr std::int64_t kGranule = std::int64_t{2} << 20;

/// Bytes [begin, end).
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::size_t size() const { return static_cast<std::size_t>(end - begin); }
};

/// Device memory with unmapped addresses on both sides.
class Region {
 public:
  virtual ~Region() = default;
  virtual std::byte* data() const = 0;
};

struct Copy {
  std::byte* device;
  std::byte* host;
  std::size_t bytes;
  bool is_on_gpu = false;  ///< `host` points into gpu_memory().
};

/// Thrown when the subject is at fault and its case cannot go on.
struct SubjectFault {
  Fault fault;
  std::string detail;
  std::optional<ExpectedValue> expected;
};

/// A problem that is not the subject's fault, such as running out of memory, is thrown as an Error.
class Device {
 public:
  virtual ~Device() = default;
  virtual std::string name() const = 0;
  virtual std::int64_t memory_bytes() const { return 0; }
  /// The number of devices of its kind that the process sees.
  virtual int count() const { return 1; }

  /// Maps `bytes`, a multiple of kGranule. Only the `live` extents, which are in order, need memory of their
  /// own. The whole region starts as zeros and can be read, as in a real pool.
  virtual std::unique_ptr<Region> map(std::int64_t bytes, std::span<const Extent> live) = 0;

  /// Chooses the stream for what follows, and returns it for the subject.
  virtual void* select(Launch launch) = 0;

  virtual void fill(std::byte* target, std::byte value, std::size_t bytes) = 0;

  /// On a stream other than the default, the copies are delayed until download(). So work that is not ordered
  /// after them reads the wrong inputs, and its results are overwritten.
  virtual void upload(std::span<const Copy> copies) = 0;

  /// Waits for all work, then copies, after which the sources are undefined. Throws a SubjectFault if the
  /// work failed.
  virtual void download(std::span<const Copy> copies) = 0;

  /// Whether the last upload's delay ran out before download(), as it does if the subject synchronises.
  virtual bool was_waited_for() const { return false; }

  /// Records the work that `enqueue` puts on the stream. `enqueue` must outlive the replays.
  virtual void capture(const std::function<void()>& enqueue) = 0;
  virtual void replay() = 0;
};

std::unique_ptr<Device> open_cpu();

/// Throws an Error that says why if there is no GPU to use.
std::unique_ptr<Device> open_cuda();

}  // namespace attnfuzz
