// Fuzzes any subject with whole cases. The subject may give no code coverage, so an input is also kept if its
// case has a new pair of traits, because faults tend to lie where features interact.

#include "fuzz/target.hpp"
#include "harness/library.hpp"
#include "harness/worker/worker.hpp"
#include "properties/case_source.hpp"

namespace attnfuzz::fuzz {
namespace {

Traits pairs_of(const Traits& traits) {
  Traits pairs;
  for (std::size_t i = 0; i < traits.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) pairs.push_back(traits[i] + traits[j]);
  }
  return pairs;
}

class AnySubject final : public Target {
 public:
  AnySubject(const Contract& contract, Size largest, std::function<Outcome(const Case&)> run)
      : source_(contract, 0), max_work_(contract->max_work), largest_(largest), run_(std::move(run)) {}

  std::vector<std::string> kinds() const override {
    std::vector<std::string> kinds;
    for (const Property* property : source_.properties()) kinds.emplace_back(property->name);
    return kinds;
  }

  Execution run(std::string_view bytes) override {
    const Shown input = show(bytes);
    const Case& c = *input.c;
    if (work_of(c) > max_work_) return {.kind = input.kind, .reached = false, .too_large = true};
    Execution execution{input.kind, run_(c)};
    execution.reached = execution.outcome.failure || execution.outcome.tally.judged > 0;
    execution.tested.add(sizes_of(c));
    execution.traits = pairs_of(traits_of(c, execution.outcome.exercised));
    return execution;
  }

  Shown show(std::string_view bytes) const override {
    ByteChoices choices(bytes);
    DrawnCase drawn = source_.draw(choices, largest_);
    const auto& all = source_.properties();
    const auto kind = std::find(all.begin(), all.end(), drawn.property) - all.begin();
    return {.kind = static_cast<std::size_t>(kind), .c = std::move(drawn.c)};
  }

 private:
  CaseSource source_;
  std::int64_t max_work_;
  Size largest_;
  std::function<Outcome(const Case&)> run_;
};

}  // namespace

std::unique_ptr<Target> through_worker(const Subject& subject, const WorkerSettings& settings) {
  const auto worker = std::make_shared<Worker>(subject, settings);
  return std::make_unique<AnySubject>(subject.contract, Size::medium,
                                      [=](const Case& c) { return worker->run(c); });
}

std::unique_ptr<Target> in_process(const Subject& subject, const WorkerSettings& settings) {
  struct Loaded {
    std::unique_ptr<Device> device = open_cpu();
    std::optional<Runner> runner;
  };
  const auto loaded = std::make_shared<Loaded>();
  loaded->runner.emplace(load_subjects(subject.library).at(subject.index), subject.contract, *loaded->device,
                         settings.method);
  return std::make_unique<AnySubject>(subject.contract, Size::tiny,
                                      [=](const Case& c) { return loaded->runner->run(c); });
}

}  // namespace attnfuzz::fuzz
