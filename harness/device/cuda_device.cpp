#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "harness/device/cuda_copies.hpp"
#include "harness/device/cuda_memory.hpp"
#include "harness/device/device.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// Checks a CUDA call that the subject cannot cause to fail.
void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw Error(fmt::format("cannot {}: {}", action, cudaGetErrorString(status)));
}

/// Checks a CUDA call that also reports failures of the subject's earlier work.
void blame(cudaError_t status, Fault fault, const char* context) {
  if (status == cudaErrorMemoryAllocation) check(status, "go on");
  if (status != cudaSuccess)
    throw SubjectFault{fault, fmt::format("{}{}", context, cudaGetErrorString(status))};
}

template <class Condition>
void wait_until(Condition condition, Clock::duration longest) {
  const auto deadline = Clock::now() + longest;
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(20us);
}

/// Copies are asynchronous only from and to pinned memory.
class PinnedBuffer {
 public:
  PinnedBuffer() = default;
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer() { cudaFreeHost(data_); }

  /// Returns the address that the GPU should use for the far side of each copy. Earlier contents are lost.
  std::vector<std::byte*> hold(std::span<const Copy> copies) {
    std::size_t bytes = kGranule;
    for (const Copy& copy : copies) bytes += copy.is_on_gpu ? 0 : padded(copy);
    if (bytes > capacity_) {
      cudaFreeHost(data_);
      data_ = nullptr;
      capacity_ = 0;
      check(cudaMallocHost(&data_, std::bit_ceil(bytes)), "allocate pinned memory");
      capacity_ = std::bit_ceil(bytes);
    }
    std::vector<std::byte*> places;
    places.reserve(copies.size());
    for (auto* next = static_cast<std::byte*>(data_); const Copy& copy : copies)
      places.push_back(copy.is_on_gpu ? copy.host : std::exchange(next, next + padded(copy)));
    return places;
  }

 private:
  static std::size_t padded(const Copy& copy) { return round_up(static_cast<std::int64_t>(copy.bytes), 16); }

  void* data_ = nullptr;
  std::size_t capacity_ = 0;
};

class CudaDevice final : public Device {
 public:
  CudaDevice() {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "query the GPU");
    name_ = fmt::format("{} (sm_{}{})", properties.name, properties.major, properties.minor);
    memory_bytes_ = static_cast<std::int64_t>(properties.totalGlobalMem);
    check(cudaGetDeviceCount(&count_), "count the GPUs");
    check(cudaStreamCreateWithFlags(&own_stream_, cudaStreamNonBlocking), "create a stream");
  }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override {
    released_ = true;
    cudaDeviceSynchronize();
    if (graph_ != nullptr) cudaGraphExecDestroy(graph_);
    cudaStreamDestroy(own_stream_);
  }

  std::string name() const override { return name_; }
  std::int64_t memory_bytes() const override { return memory_bytes_; }
  int count() const override { return count_; }

  std::unique_ptr<Region> map(std::int64_t bytes, std::span<const Extent> live) override {
    return memory_.map(bytes, live);
  }

  void* select(Launch launch) override {
    stream_ = launch == Launch::default_stream ? nullptr : own_stream_;
    return stream_;
  }

  void fill(std::byte* target, std::byte value, std::size_t bytes) override {
    blame(cudaMemsetAsync(target, static_cast<int>(value), bytes, stream_), Fault::crash, "");
  }

  void upload(std::span<const Copy> copies) override {
    const std::vector<std::byte*> staged = pinned_.hold(copies);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      if (!copies[i].is_on_gpu) std::memcpy(staged[i], copies[i].host, copies[i].bytes);
    }
    waited_for_ = false;
    if (stream_ != nullptr) hold_back();
    transfer(copies, staged, Direction::up);
  }

  void download(std::span<const Copy> copies) override {
    if (!released_) release();
    // Like a real caller's, the copies wait only for this stream. The subject must join other streams to it.
    const std::vector<std::byte*> staged = pinned_.hold(copies);
    transfer(copies, staged, Direction::down);
    blame(cudaDeviceSynchronize(), Fault::crash, "");
    for (std::size_t i = 0; i < copies.size(); ++i) {
      if (!copies[i].is_on_gpu) std::memcpy(copies[i].host, staged[i], copies[i].bytes);
    }
  }

  bool was_waited_for() const override { return waited_for_; }

  void capture(const std::function<void()>& enqueue) override {
    if (graph_ != nullptr) cudaGraphExecDestroy(std::exchange(graph_, nullptr));
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "start a capture");
    cudaGraph_t graph = nullptr;
    try {
      enqueue();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    blame(cudaStreamEndCapture(stream_, &graph), Fault::error, "the capture failed: ");
    const cudaError_t status = cudaGraphInstantiate(&graph_, graph, 0);
    cudaGraphDestroy(graph);
    blame(status, Fault::error, "the captured graph is invalid: ");
  }

  void replay() override { blame(cudaGraphLaunch(graph_, stream_), Fault::error, "the replay failed: "); }

 private:
  enum class Direction { up, down };

  /// A download also clears the device's side. Work that ignores the next call's stream then reads zeros, and
  /// not this call's inputs.
  void transfer(std::span<const Copy> copies, std::span<std::byte* const> staged, Direction direction) {
    const bool is_down = direction == Direction::down;
    std::vector<Transfer> transfers;
    transfers.reserve(copies.size());
    for (std::size_t i = 0; i < copies.size(); ++i) {
      transfers.push_back({copies[i].device, staged[i], copies[i].bytes});
      if (is_down) std::swap(transfers.back().target, transfers.back().source);
    }
    if (has_copy_kernel_ && fits_one_kernel(transfers))
      return blame(copy_in_one_kernel(transfers, is_down, stream_), Fault::crash, "");
    for (const Transfer& one : transfers)
      blame(cudaMemcpyAsync(one.target, one.source, one.bytes, cudaMemcpyDefault, stream_), Fault::crash, "");
    for (std::size_t i = 0; is_down && i < copies.size(); ++i)
      fill(copies[i].device, std::byte{0}, copies[i].bytes);
  }

  /// Stalls the stream, so that work which ignores it runs before the inputs arrive. The stall has a time
  /// limit, because a subject may wait for its stream.
  void hold_back() {
    released_ = false;
    const auto stall = [](void* self) {
      auto& device = *static_cast<CudaDevice*>(self);
      wait_until([&] { return device.released_.load(); }, 50ms);
      device.waited_for_ = !device.released_;
    };
    check(cudaLaunchHostFunc(stream_, stall, this), "stall the stream");
  }

  /// Gives work on other streams time to run too early, and then ends the stall.
  void release() {
    wait_until([] { return cudaStreamQuery(nullptr) != cudaErrorNotReady; }, 20ms);
    std::this_thread::sleep_for(200us);
    released_ = true;
  }

  std::string name_;
  std::int64_t memory_bytes_ = 0;
  int count_ = 0;
  bool has_copy_kernel_ = can_copy_in_one_kernel();
  CudaMemory memory_;
  PinnedBuffer pinned_;
  cudaStream_t own_stream_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t graph_ = nullptr;
  std::atomic<bool> released_ = true;
  std::atomic<bool> waited_for_ = false;
};

}  // namespace

std::unique_ptr<Device> open_cuda() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
    throw Error("no NVIDIA driver is installed");
  check(cudaSetDevice(0), "use a GPU");
  return std::make_unique<CudaDevice>();
}

}  // namespace attnfuzz
