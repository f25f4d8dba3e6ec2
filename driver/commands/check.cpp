#include <fmt/core.h>

#include "driver/files.hpp"
#include "driver/session.hpp"
#include "properties/case_source.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {

namespace {

/// Reads the configuration that --like names, and checks it before any subject is loaded.
std::string read_model_file(std::filesystem::path path) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) path /= "config.json";
  std::string text = read_file(path);
  naming_file(path, [&] { return model_like(text, nullptr); });
  return text;
}

bool takes_model(const Subject& subject, const std::string& like) {
  try {
    model_like(like, &subject.contract);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

int check(const Options& options) {
  check_property_names(options.properties);
  const std::string like = options.like.empty() ? "" : read_model_file(options.like);
  if (options.out) prepare_folder(*options.out);
  const std::unique_ptr<Journal> journal = Journal::open(options);
  FoundSubjects found = find_subjects(options);
  const auto source_for = [&](const Subject& subject) {
    return CaseSource(subject.contract, 0, options.properties);
  };
  if (options.subjects.empty())
    std::erase_if(found.subjects, [&](const Subject& subject) {
      return source_for(subject).properties().empty() || (!like.empty() && !takes_model(subject, like));
    });

  const bool counted_run = options.cases || !options.seconds;
  const std::int64_t cases = counted_run ? options.cases.value_or(kDefaultCases) : kSaturated;
  std::string banner = fmt::format("seed {}", options.seed);
  if (counted_run) banner += fmt::format(", {} per subject", counted(cases, "case"));
  if (options.seconds) banner += fmt::format(", {:g} s in all", *options.seconds);
  if (options.shards > 1) banner += fmt::format(", shard {}/{}", options.shard, options.shards);
  const Gpus gpus = gpus_for(options, found, options.jobs);
  banner += gpus_text(gpus);
  if (journal) {
    journal->begin(options, "check", found,
                   {{"--cases", counted_run ? std::to_string(cases) : "no limit"},
                    {"--time", options.seconds ? fmt::format("{}s", *options.seconds) : "no limit"},
                    {"--like", like.empty() ? "none" : checksum_of(like)}});
  }

  const std::int64_t planned = counted_run ? ceil_div(cases - options.shard + 1, options.shards) : 0;
  const auto run = [&](const Subject& subject, const SuiteObserver& observer, SubjectResult& result) {
    if (const auto lacking = source_for(subject).lacking(options.properties);
        !options.subjects.empty() && !lacking.empty()) {
      result.trouble = "its contract lacks the features needed by the property " + lacking.front();
      return;
    }
    SuiteSettings settings = suite_settings(options, subject, gpus);
    if (journal) settings.from = journal->position();
    settings.cases = cases;
    settings.like = like;
    if (options.seconds) settings.seconds = *options.seconds / static_cast<double>(found.subjects.size());
    run_suite(subject, worker_settings(options), settings, observer, result);
  };
  return conclude(options, run_subjects(options, found, "check", banner, planned, run, journal.get()));
}

}  // namespace attnfuzz::driver
