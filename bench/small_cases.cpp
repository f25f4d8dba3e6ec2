// Runs cases of a known mean size through workers, as `check` does, and prints their rate as JSON.
#include <fmt/core.h>
#include <sys/resource.h>

#include <filesystem>
#include <future>

#include "harness/worker/worker.hpp"
#include "problem/attention/shapes.hpp"
#include "problem/attention/validate.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/case_gen.hpp"
#include "support/error.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz {
namespace {

constexpr int kWarmUpCases = 10;

struct Settings {
  std::string subject;
  std::string device;
  int jobs = 1;
  int cases = 0;  ///< The number of cases for each job.
  int batch_times = 1;
  int length_times = 1;
};

struct Sums {
  std::int64_t requests = 0;
  std::int64_t rows = 0;
  std::int64_t keys = 0;
  std::int64_t work = 0;
};

/// Draws a call with on average 4 requests of 8 rows and 64 keys. All but its shape is drawn as in `check`.
attention::Case small_case(const Settings& settings, const attention::Contract& contract, int job,
                           int index) {
  RandomChoices choices(random_for(job, index));
  Call call;
  call.dtype = choices.pick(contract.dtypes.members());
  call.heads = {8, 8, 64, 64};
  draw_paging(choices, contract, call);
  const int batch = choices.between(1, 7) * settings.batch_times;
  for (int sequence = 0; sequence < batch; ++sequence) {
    const int rows = choices.between(1, 15);
    const int keys = rows + choices.between(0, 112);
    call.requests.push_back({sequence, rows * settings.length_times, keys * settings.length_times});
  }
  draw_all_but_shape(choices, contract, call);
  return {{call}};
}

Sums run_cases(const Settings& settings, Worker& worker, int job, int cases) {
  Sums sums;
  for (int index = 0; index < cases; ++index) {
    const auto c = small_case(settings, worker.subject().contract.as<attention::Contract>(), job, index);
    validate(c);
    const Outcome outcome = worker.run(c);
    if (outcome.failure) throw Error(fmt::format("case {} fails: {}", index, outcome.failure->detail));
    if (outcome.sampled) throw Error(fmt::format("case {} is too large to be judged whole", index));
    const Extents extents = extents_of(c.calls);
    sums.requests += extents.batch;
    sums.rows += extents.q_rows;
    sums.keys += extents.kv_rows;
    sums.work += work_of(c);
  }
  return sums;
}

Subject bundled_subject(const Command& command, const std::string& library, const std::string& name) {
  int index = 0;
  for (const Listing& listing : list_library(command, library)) {
    if (listing.name == name)
      return {name, "", library, index, listing.device, parse_contract(listing.contract)};
    ++index;
  }
  throw Error(name + " is not a bundled subject");
}

void measure(const Settings& settings) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const Command command{build / "bin/attnfuzz", "worker"};
  const Subject subject =
      bundled_subject(command, build / fmt::format("lib/attnfuzz/libattnfuzz_bundled_{}.so", settings.device),
                      settings.subject);
  std::deque<Worker> workers;
  for (int job = 0; job < settings.jobs; ++job) workers.emplace_back(subject, WorkerSettings{command});
  const auto on_all_workers = [&](int cases) {
    std::vector<std::future<Sums>> parts(settings.jobs);
    for (int job = 0; job < settings.jobs; ++job)
      parts[job] =
          std::async(std::launch::async, [&, job] { return run_cases(settings, workers[job], job, cases); });
    Sums all;
    for (auto& future : parts) {
      const Sums part = future.get();
      all = {all.requests + part.requests, all.rows + part.rows, all.keys + part.keys, all.work + part.work};
    }
    return all;
  };
  on_all_workers(std::min(kWarmUpCases, settings.cases));
  const Stopwatch watch;
  const Sums sums = on_all_workers(settings.cases);
  const double seconds = watch.seconds();
  workers.clear();
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  fmt::print(
      R"({{"cases": {}, "seconds": {}, "requests": {}, "rows": {}, "keys": {}, "work": {}, "kib": {}}})"
      "\n",
      settings.cases * settings.jobs, seconds, sums.requests, sums.rows, sums.keys, sums.work,
      usage.ru_maxrss);
}

}  // namespace
}  // namespace attnfuzz

int main(int count, char** words) {
  try {
    if (count != 7)
      throw attnfuzz::Error("expected SUBJECT cpu|cuda JOBS CASES_EACH BATCH_TIMES LENGTH_TIMES");
    attnfuzz::measure({words[1], words[2], std::stoi(words[3]), std::stoi(words[4]), std::stoi(words[5]),
                       std::stoi(words[6])});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
