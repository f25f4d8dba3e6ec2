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

/// The wanted rows of one request. Each KV head is computed in the same blocks.
struct Job {
  /// Pairs [begin, end) of row and query head. They are numbered through a group's heads, and then the rows.
  struct Block {
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };

  std::int64_t request = 0;
  KeyRange keys;
  std::vector<Block> blocks;
  double work = 0;  ///< An upper bound on the multiply-adds for each KV head.
};

struct Worker {
  KeyCache cache;
  BlockSolver solver;
  std::vector<RowId> rows;
};

std::vector<Job> jobs_of(const Problem& problem) {
  const Heads& heads = problem.semantics.heads;
  std::vector<Job> jobs;
  for (const RowRange& range : problem.rows) {
    if (range.begin == range.end) continue;
    if (jobs.empty() || jobs.back().request != range.request) jobs.push_back({range.request});
    Job& job = jobs.back();
    const RequestInputs& request = problem.requests[range.request];
    const KeyRange keys{visible(problem.semantics.options, request, range.begin).begin,
                        visible(problem.semantics.options, request, range.end - 1).end};
    job.keys = hull(job.keys, keys);
    const std::int64_t end = range.end * heads.group();
    for (std::int64_t begin = range.begin * heads.group(); begin < end; begin += kBlockRows)
      job.blocks.push_back({begin, std::min(begin + kBlockRows, end)});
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
      if (threads_ > 1 && std::ssize(job.blocks) >= threads_ && job.work >= kWorkPerThread * threads_) {
        for (int kv_head = 0; kv_head < heads_.kv; ++kv_head) share(job, kv_head);
      } else {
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
  void do_alone(Worker& worker, const Job& job, int kv_head) const {
    worker.cache.load(heads_, problem_.requests[job.request], kv_head, job.keys);
    for (const Job::Block& block : job.blocks) do_block(worker, worker.cache, job.request, kv_head, block);
  }

  void share(const Job& job, int kv_head) {
    KeyCache& cache = workers_.front().cache;
    cache.load(heads_, problem_.requests[job.request], kv_head, job.keys);
    // Go backwards, so that under a causal mask the longest blocks come first. Buffers then grow only once.
    parallel_for(std::ssize(job.blocks), threads_, [&](int worker, std::int64_t index) {
      do_block(workers_[worker], cache, job.request, kv_head, job.blocks.rbegin()[index]);
    });
  }

  void do_block(Worker& worker, const KeyCache& cache, std::int64_t request, int kv_head,
                const Job::Block& block) const {
    const int group = heads_.group();
    worker.rows.clear();
    for (std::int64_t n = block.begin; n < block.end; ++n)
      worker.rows.push_back({request, n / group, kv_head * group + static_cast<int>(n % group)});
    consume_(worker.solver.solve(problem_.semantics, problem_.requests[request], cache, worker.rows));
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
