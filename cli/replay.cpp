#include <algorithm>

#include "cli/session.hpp"
#include "problem/describe.hpp"
#include "problem/error.hpp"
#include "problem/shapes.hpp"
#include "properties/saved_cases.hpp"

namespace attnfuzz::cli {

int replay(const Options& options) {
  const std::vector<SavedCase> cases = load_cases(options.paths);
  FoundSubjects found = find_subjects(options);
  // A subject that the user names gets every case. Of the bundled ones, each gets those within its contract.
  const Outsiders outsiders = options.subjects.empty() ? Outsiders::skip : Outsiders::run;
  if (outsiders == Outsiders::skip) {
    const auto takes = [](const Subject& subject, const SavedCase& saved) {
      return !breach(subject.contract, saved.c);
    };
    for (const SavedCase& saved : cases) {
      if (std::any_of(found.subjects.begin(), found.subjects.end(),
                      [&](const Subject& s) { return takes(s, saved); }))
        continue;
      const Subject& first = found.subjects.front();
      throw Error(saved.file + ": is outside the contract of every bundled kernel (for " + first.label +
                  ", " + *breach(first.contract, saved.c) + "); name a subject with --subject");
    }
    std::erase_if(found.subjects, [&](const Subject& subject) {
      return std::none_of(cases.begin(), cases.end(),
                          [&](const SavedCase& saved) { return takes(subject, saved); });
    });
  }
  WorkerSettings worker = worker_settings(options);
  worker.method.threads = usable_cores();
  const auto run = [&](const Subject& subject, const SuiteObserver& observer, SubjectResult& result) {
    run_saved(subject, worker, cases, outsiders, suite_settings(options, subject), observer, result);
  };
  return conclude(options, run_subjects(options, found, "replay", counted(std::ssize(cases), "case"),
                                        std::ssize(cases), run));
}

}  // namespace attnfuzz::cli
