#include "driver/triage/investigation.hpp"

#include "driver/triage/diagnose.hpp"
#include "harness/worker/profile.hpp"

namespace attnfuzz {

Investigation::Investigation(const Subject& subject, WorkerSettings settings, FailingCase failing,
                             Excuse excuse, std::launch policy, const Foresee& foresee)
    : failing_(std::move(failing)), excuse_(std::move(excuse)), worker_(subject, std::move(settings)) {
  worker_.set_hurried(failing_.is_large);
  shrunk_ = std::async(policy, [this] {
    const ProfiledPhase uncounted;
    return shrunk_finding(worker_, failing_, excuse_);
  });
  confirmed_ = std::async(policy, [this, shrunk = shrunk_] {
    const ProfiledPhase uncounted;
    Step step{shrunk.get()};
    try {
      attnfuzz::confirm(worker_, failing_, excuse_, step.finding);
    } catch (...) {
      step.thrown = std::current_exception();
    }
    return step;
  });
  diagnosed_ = std::async(policy, [this, confirmed = confirmed_] {
    const ProfiledPhase uncounted;
    Step step = confirmed.get();
    if (!step.thrown) step.remark = diagnose(worker_, step.finding);
    return step;
  });
  foreseen_ = std::async(policy, [foresee, confirmed = confirmed_] {
    if (const Step& step = confirmed.get(); foresee && !step.thrown) foresee(step.finding);
  });
}

void Investigation::confirm(Finding& finding) const {
  const Step& step = confirmed_.get();
  finding = step.finding;
  if (step.thrown) std::rethrow_exception(step.thrown);
}

Diagnose Investigation::diagnosis() const {
  return [this](Finding& finding) {
    const auto& [found, thrown, remark] = diagnosed_.get();
    finding.explanation = found.explanation;
    finding.passes_without = found.passes_without;
    finding.fails_without = found.fails_without;
    finding.boundaries = found.boundaries;
    finding.refuting = found.refuting;
    return remark;
  };
}

}  // namespace attnfuzz
