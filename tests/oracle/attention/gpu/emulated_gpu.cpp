#include "tests/oracle/attention/gpu/emulated_gpu.hpp"

#include <attnfuzz/simt.hpp>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "oracle/attention/gpu/kernels.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle::test {
namespace {

struct OnFibers {
  static int thread() { return simt::thread_index(); }
  static std::int64_t block() { return simt::block_index().x; }
  static void sync_block(simt::detail::Site site = simt::detail::Site::current()) { simt::sync_block(site); }
  static void sync_warp() { simt::sync_warp(); }

  template <class T>
  static T shuffle_xor(const T& value, int mask) {
    return simt::shuffle_xor(value, mask);
  }

  template <class T>
  static T& shared() {
    return *simt::shared_memory<T>();
  }

  /// Sums in fp32 are cut towards zero after every term, as a matrix unit cuts them after every step.
  template <class T>
  static void mma(T (&sums)[4], const T (&a)[4], const T (&b)[2]) {
    static T shared[gpu::kWarps][3][8][8];
    auto& lines = shared[thread() / gpu::kLanes];
    const int g = thread() % gpu::kLanes / 4;
    const int t = thread() % 4;
    for (int i = 0; i < 4; ++i) lines[i % 2][g][t + i / 2 * 4] = a[i];
    for (int i = 0; i < 2; ++i) lines[2][g][t + i * 4] = b[i];
    simt::sync_warp();
    for (int k = 0; k < 8; ++k) {
      for (int i = 0; i < 4; ++i) {
        const double sum = sums[i] + double{lines[i / 2][g][k]} * lines[2][2 * t + i % 2][k];
        sums[i] = static_cast<T>(sum);
        if (std::abs(sums[i]) > std::abs(sum)) sums[i] = std::nextafter(sums[i], T{0});
      }
    }
    simt::sync_warp();
  }

  static void merge(gpu::Summary& total, const gpu::Summary& part) {
    total.tally += part.tally;
    total.first_wrong = std::min(total.first_wrong, part.first_wrong);
  }
};

void run_on_fibers(gpu::Kernel kernel, const gpu::Round& round) { gpu::run_thread<OnFibers>(kernel, round); }

class EmulatedGpu final : public gpu::Machine {
 public:
  gpu::Memory allocate(std::size_t bytes) override {
    gpu::Memory memory(std::malloc(bytes), [](void* data) { std::free(data); });
    std::memset(memory.get(), 0xff, bytes);
    return memory;
  }
  void upload(void* target, const void* source, std::size_t bytes) override {
    std::memcpy(target, source, bytes);
  }
  void download(void* target, const void* source, std::size_t bytes) override {
    upload(target, source, bytes);
  }

  void run(gpu::Kernel kernel, std::int64_t blocks, const gpu::Round& round) override {
    // Each launch takes its warps and lanes in another order.
    const std::uint64_t seed = std::exchange(simt::cpu::settings().seed, ++launches_);
    const simt::LaunchResult result = simt::launch(
        run_on_fibers,
        {.grid = {blocks}, .threads = gpu::kThreads, .shared_bytes = gpu::shared_bytes_of<OnFibers>(kernel)},
        kernel, round);
    simt::cpu::settings().seed = seed;
    if (!result.ok()) throw Error(result.error);
  }

 private:
  std::uint64_t launches_ = 0;
};

}  // namespace

gpu::Machine& emulated_gpu() {
  static EmulatedGpu machine;
  return machine;
}

}  // namespace attnfuzz::oracle::test
