#include "oracle/attention/evaluate.hpp"

#include <algorithm>
#include <vector>

#include "oracle/attention/cpu/blocked.hpp"
#include "oracle/attention/exact.hpp"
#include "oracle/attention/gpu/oracle.hpp"
#include "oracle/attention/gpu/resident.hpp"
#include "oracle/parallel.hpp"

namespace attnfuzz::oracle {
namespace {

/// The number of (row, query head) pairs in one block.
constexpr std::int64_t kBlockRows = 48;

/// A thread is started only for this many multiply-adds, which take about a millisecond.
constexpr double kWorkPerThread = 0x1p21;

/// The wanted rows of one request. For each KV head, blocks run through its query heads first, then the rows.
struct Job {
  std::span<const RowRange> ranges;
  KeyRange keys;
  std::int64_t blocks = 0;
  double work = 0;  ///< Multiply-adds per KV head, at most.
};

struct Worker {
  KeyCache cache;
  BlockSolver solver;
  std::vector<RowId> rows;
};

std::int64_t blocks_in(const RowRange& range, const Heads& heads) {
  return ((range.end - range.begin) * heads.group() + kBlockRows - 1) / kBlockRows;
}

std::vector<Job> jobs_of(const Problem& problem) {
  const Heads& heads = problem.semantics.heads;
  std::vector<Job> jobs;
  for (const RowRange& range : problem.rows) {
    if (jobs.empty() || jobs.back().ranges.front().request != range.request) jobs.push_back({{&range, 0}});
    Job& job = jobs.back();
    job.ranges = {job.ranges.data(), job.ranges.size() + 1};
    if (range.begin == range.end) continue;
    const RequestInputs& request = problem.requests[range.request];
    const KeyRange keys{visible(problem.semantics.options, request, range.begin).begin,
                        visible(problem.semantics.options, request, range.end - 1).end};
    job.keys = hull(job.keys, keys);
    job.blocks += blocks_in(range, heads);
    job.work += static_cast<double>(range.end - range.begin) * heads.group() *
                static_cast<double>(keys.size() + 1) * (heads.qk_size + heads.v_size);
  }
  return jobs;
}

class Evaluation {
 public:
  Evaluation(const Problem& problem, int threads, const Consumer& consume)
      : problem_(problem), heads_(problem.semantics.heads), consume_(consume), threads_(threads) {}

  /// All threads share each KV head of a long request. Each KV head of a short one gets one thread.
  void run() {
    const std::vector<Job> jobs = jobs_of(problem_);
    workers_.resize(threads_);
    std::vector<const Job*> short_jobs;
    double short_work = 0;
    for (const Job& job : jobs) {
      if (threads_ > 1 && job.blocks >= threads_ && job.work >= kWorkPerThread * threads_) {
        for (int kv_head = 0; kv_head < heads_.kv; ++kv_head) share(job, kv_head);
      } else if (job.blocks > 0) {
        short_jobs.push_back(&job);
        short_work += job.work * heads_.kv;
      }
    }
    const int threads = static_cast<int>(std::min<double>(threads_, 1 + short_work / kWorkPerThread));
    parallel_for(std::ssize(short_jobs) * heads_.kv, threads, [&](int worker, std::int64_t index) {
      do_alone(workers_[worker], *short_jobs[index / heads_.kv], static_cast<int>(index % heads_.kv));
    });
  }

 private:
  void load(KeyCache& cache, const Job& job, int kv_head) const {
    cache.load(heads_, problem_.requests[job.ranges.front().request], kv_head, job.keys);
  }

  void do_alone(Worker& worker, const Job& job, int kv_head) const {
    load(worker.cache, job, kv_head);
    for (const RowRange& range : job.ranges) {
      for (std::int64_t block = 0; block < blocks_in(range, heads_); ++block) {
        do_block(worker, worker.cache, range, kv_head, block);
      }
    }
  }

  void share(const Job& job, int kv_head) {
    std::vector<std::pair<const RowRange*, std::int64_t>> blocks;
    for (const RowRange& range : job.ranges) {
      for (std::int64_t block = 0; block < blocks_in(range, heads_); ++block)
        blocks.emplace_back(&range, block);
    }
    // Under a causal mask this runs the longest blocks first, which sizes buffers once and balances threads.
    std::reverse(blocks.begin(), blocks.end());
    KeyCache& cache = workers_.front().cache;
    load(cache, job, kv_head);
    parallel_for(job.blocks, threads_, [&](int worker, std::int64_t index) {
      do_block(workers_[worker], cache, *blocks[index].first, kv_head, blocks[index].second);
    });
  }

  void do_block(Worker& worker, const KeyCache& cache, const RowRange& range, int kv_head,
                std::int64_t block) const {
    const int group = heads_.group();
    const std::int64_t end = std::min((block + 1) * kBlockRows, (range.end - range.begin) * group);
    worker.rows.clear();
    for (std::int64_t n = block * kBlockRows; n < end; ++n) {
      worker.rows.push_back(
          {range.request, range.begin + n / group, kv_head * group + static_cast<int>(n % group)});
    }
    consume_(worker.solver.solve(problem_.semantics, problem_.requests[range.request], cache, worker.rows));
  }

  const Problem& problem_;
  const Heads& heads_;
  const Consumer& consume_;
  int threads_;
  std::vector<Worker> workers_;
};

void evaluate_exactly(const Problem& problem, int threads, const Consumer& consume) {
  const int heads = problem.semantics.heads.q;
  for (const RowRange& range : problem.rows) {
    parallel_for((range.end - range.begin) * heads, threads, [&](int /*worker*/, std::int64_t index) {
      std::vector<Element> out;
      const RowId id{range.request, range.begin + index / heads, static_cast<int>(index % heads)};
      const RowAnswer answer = exact_row(problem, id, out);
      consume({&answer, 1});
    });
  }
}

}  // namespace

void evaluate(const Problem& problem, const Method& method, const Consumer& consume) {
  const int threads = std::max(method.threads, 1);
  if (method.precision == Precision::exact) {
    evaluate_exactly(problem, threads, consume);
  } else if (method.precision == Precision::gpu) {
    const gpu::Oracle oracle{gpu::cuda_machine()};
    oracle.evaluate(gpu::Resident(oracle.machine, problem).problem(), consume);
  } else {
    Evaluation(problem, threads, consume).run();
  }
}

}  // namespace attnfuzz::oracle
