#include <algorithm>

#include "driver/session.hpp"
#include "driver/suite/saved_cases.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {

int replay(const Options& given) {
  const std::vector<SavedCase> cases = load_cases(given.paths);
  Options options = given;
  const auto is_backward = [](const SavedCase& saved) {
    return saved.c.operation().marker == Feature::backward;
  };
  options.calling.backward = given.calling.backward || std::ranges::all_of(cases, is_backward);
  FoundSubjects found = find_subjects(options);
  // A subject that the user names runs every case. A bundled subject runs only those within its contract.
  const OutOfContract out_of_contract = options.subjects.empty() ? OutOfContract::skip : OutOfContract::run;
  if (out_of_contract == OutOfContract::skip) {
    const auto takes = [](const Subject& subject, const SavedCase& saved) {
      return !violation(subject.contract, saved.c);
    };
    for (const SavedCase& saved : cases) {
      if (std::ranges::any_of(found.subjects, [&](const Subject& s) { return takes(s, saved); })) continue;
      const Subject& first = found.subjects.front();
      throw Error(saved.file + ": is outside the contract of every bundled kernel (for " + first.label +
                  ", " + *violation(first.contract, saved.c) + "); name a subject with --subject");
    }
    std::erase_if(found.subjects, [&](const Subject& subject) {
      return std::ranges::none_of(cases, [&](const SavedCase& saved) { return takes(subject, saved); });
    });
  }
  WorkerSettings worker = worker_settings(options);
  worker.method.threads = usable_cores();
  const auto run = [&](const Subject& subject, const SuiteObserver& observer, SubjectResult& result) {
    run_saved(subject, worker, cases, out_of_contract, suite_settings(options, subject), observer, result);
  };
  return conclude(options, run_subjects(options, found, "replay", counted(std::ssize(cases), "case"),
                                        std::ssize(cases), run));
}

}  // namespace attnfuzz::driver
