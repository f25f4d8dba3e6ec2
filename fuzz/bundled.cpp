// Fuzzes the bundled kernels of one operation with whole cases. The kernels are linked into this program.
#include <deque>

#include "fuzz/linked_subject.hpp"
#include "fuzz/target.hpp"
#include "properties/case_source.hpp"

namespace attnfuzz::fuzz {
namespace {

class Bundled final : public Target {
 public:
  explicit Bundled(std::string_view target) {
    for (const AttnfuzzSubject* entry : linked_subjects(target))
      sources_.emplace_back(subjects_.emplace_back(*entry).contract(), 0);
  }

  std::vector<std::string> kinds() const override {
    std::vector<std::string> kinds;
    kinds.reserve(subjects_.size() + 1);
    for (const LinkedSubject& subject : subjects_) kinds.push_back(subject.name());
    if (subjects_.size() > 1) kinds.emplace_back("outside-contract");
    return kinds;
  }

  Execution run(std::string_view bytes) override {
    const Input input = decode(bytes);
    Execution execution{input.kind, subjects_[input.subject].run(input.c)};
    execution.reached = execution.outcome.failure || execution.outcome.tally.judged > 0;
    if (input.kind != input.subject && execution.outcome.failed_with(Fault::refusal)) {
      execution.outcome = {};
    } else {
      execution.tested.add(sizes_of(input.c));
    }
    return execution;
  }

  Shown show(std::string_view bytes) const override {
    Input input = decode(bytes);
    const std::string name = subjects_[input.subject].name();
    return {input.kind, "on " + name, std::move(input.c), name};
  }

  /// About one drawn case in twelve has no rows. Those leave a kernel almost nothing to do, so three in four
  /// of them are drawn again.
  bool mutate(std::string& bytes, std::size_t max_bytes, Choices& random) const override {
    if (!Target::mutate(bytes, max_bytes, random)) return false;
    while (features_used(decode(bytes).c).has(Feature::empty_batch) && !random.one_in(4)) {
      bytes.clear();
      while (bytes.empty()) Target::mutate(bytes, max_bytes, random);
    }
    return true;
  }

 private:
  struct Input {
    std::size_t subject;
    std::size_t kind;
    Case c;
  };

  /// One case in 16 is drawn for the first kernel, which accepts any type, size and strides. If it is outside
  /// the chosen kernel's contract, that kernel must get it right or refuse it.
  Input decode(std::string_view bytes) const {
    ByteChoices choices(bytes);
    const std::size_t subject = choices.below(subjects_.size());
    const bool borrowed = choices.one_in(16);
    Case c = sources_[borrowed ? 0 : subject].draw(choices, Size::tiny).c;
    const bool outside = borrowed && violation(subjects_[subject].contract(), c);
    return {subject, outside ? subjects_.size() : subject, std::move(c)};
  }

  std::deque<LinkedSubject> subjects_;
  std::vector<CaseSource> sources_;
};

}  // namespace

std::unique_ptr<Target> bundled(std::string_view target) { return std::make_unique<Bundled>(target); }

}  // namespace attnfuzz::fuzz
