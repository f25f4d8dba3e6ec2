#include <fmt/core.h>

#include <algorithm>

#include "cli/session.hpp"
#include "problem/describe.hpp"
#include "problem/saturating.hpp"
#include "problem/text_file.hpp"
#include "properties/property.hpp"

namespace attnfuzz::cli {
namespace {

/// Each worker has a CUDA context of some hundred megabytes, and they take turns on the GPU.
constexpr int kMostGpuWorkers = 8;
constexpr int kMostCpuWorkers = 64;

}  // namespace

int check(const Options& options) {
  check_property_names(options.properties);
  if (options.out) prepare_folder(*options.out);
  const FoundSubjects found = find_subjects(options);

  const bool counted_run = options.cases || !options.seconds;
  SuiteSettings settings{.seed = options.seed,
                         .cases = counted_run ? options.cases.value_or(kDefaultCases) : kSaturated,
                         .shard = options.shard,
                         .shards = options.shards,
                         .properties = options.properties};
  std::string banner = fmt::format("seed {}", options.seed);
  if (counted_run) banner += fmt::format(", {} per subject", counted(settings.cases, "case"));
  if (options.seconds) {
    settings.seconds = *options.seconds / static_cast<double>(found.subjects.size());
    banner += fmt::format(", {:g} s in all", *options.seconds);
  }
  if (options.shards > 1) banner += fmt::format(", shard {}/{}", options.shard, options.shards);

  const std::int64_t planned = counted_run ? ceil_div(settings.cases - options.shard + 1, options.shards) : 0;
  const auto run = [&](const Subject& subject, const SuiteObserver& observer, SubjectResult& result) {
    settings.jobs = options.jobs.value_or(
        std::min(usable_cores(), subject.device == DeviceKind::cuda ? kMostGpuWorkers : kMostCpuWorkers));
    run_suite(subject, worker_settings(options), settings, observer, result);
  };
  return conclude(options, run_subjects(options, found, "check", banner, planned, run));
}

}  // namespace attnfuzz::cli
