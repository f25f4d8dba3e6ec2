#include "oracle/backward/head_runner.hpp"

#include "oracle/backward/stages.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle::backward {
namespace {

// A block on the host fits its cache, and one on the GPU takes about 200 MB.
constexpr std::int64_t kHostScores = 1 << 16;
constexpr std::int64_t kHostRows = 48;
constexpr std::int64_t kGpuScores = 1 << 21;
constexpr std::int64_t kGpuRows = 1 << 14;
/// A head with fewer scores is done on the host before a GPU that other workers share would be free.
constexpr std::int64_t kWorthTheGpu = 1 << 15;

struct OnHost {
  struct Team {
    static constexpr int lane = 0;
    static constexpr int lanes = 1;
    static double sum(double x) { return x; }
    static double max(double x) { return x; }
  };

  template <class Stage>
  static void rows(const Head& head, const Block& block) {
    for (std::int64_t r = 0; r < block.rows; ++r) Stage::run(Team{}, head, block, r);
  }
  static void multiply(const Product& product) { oracle::multiply(product); }
};

}  // namespace

bool HeadRunner::try_on_gpu(const HeadPlace& place, Sums sums) {
  const RequestInputs& request = problem_.requests[place.request];
  const std::int64_t rows = request.q_len * problem_.semantics.heads.group();
  // With few rows, copying the keys would cost more than the computation.
  const bool pays = rows >= 8 && rows * request.kv_len >= kWorthTheGpu;
  const bool is_required = precision_ == Precision::gpu;
  if (!is_required && !(may_use_gpu_ && precision_ == Precision::fp64 && pays)) return false;
  staged_.load(problem_, place.request, place.kv_head, sums, kGpuScores, kGpuRows);
  try {
    run_on_gpu(staged_);
  } catch (const Error&) {
    // The subject may hold all of the GPU's memory, so the CPU takes over.
    if (is_required) throw;
    return false;
  }
  return true;
}

const Head& HeadRunner::run(const HeadPlace& place, Sums sums) {
  if (try_on_gpu(place, sums)) return staged_.head();
  staged_.load(problem_, place.request, place.kv_head, sums, kHostScores, kHostRows);
  scratch_.resize(std::max(scratch_.size(), staged_.scratch_bytes()));
  const Head head = staged_.placed_at(staged_.data(), scratch_.data());
  OnHost host;
  for (const Block& block : staged_.blocks()) run_block(host, head, block);
  return staged_.head();
}

}  // namespace attnfuzz::oracle::backward
