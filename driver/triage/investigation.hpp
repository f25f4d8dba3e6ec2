// Takes one failing case through shrinking, confirmation and diagnosis, on a worker of its own.
#pragma once

#include <exception>
#include <functional>
#include <future>
#include <optional>
#include <string>

#include "driver/triage/finding.hpp"

namespace attnfuzz {

/// Adds a finding's boundaries and cause. Returns a remark if the search ended early.
using Diagnose = std::function<std::optional<std::string>(Finding&)>;

/// Is shown a confirmed finding early. What it throws is ignored.
using Foresee = std::function<void(const Finding&)>;

/// Its results depend only on the case, so the work may start before anyone knows that it is needed.
class Investigation {
 public:
  /// With std::launch::async, all the steps run at once in the background. With std::launch::deferred, each
  /// runs when its result is asked for.
  Investigation(const Subject& subject, WorkerSettings settings, FailingCase failing, Excuse excuse,
                std::launch policy = std::launch::deferred, const Foresee& foresee = {});
  Investigation(const Investigation&) = delete;
  Investigation& operator=(const Investigation&) = delete;
  ~Investigation() { worker_.cancel(); }

  const FailingCase& failing() const { return failing_; }

  /// If interrupted, returns the simplest case so far.
  Finding shrunk() const { return shrunk_.get(); }
  /// Replaces the finding with the confirmed one. If this throws, the finding holds the progress so far.
  void confirm(Finding& finding) const;
  /// Returns the function that diagnoses the confirmed finding.
  Diagnose diagnosis() const;

 private:
  struct Step {
    Finding finding;
    std::exception_ptr thrown;
    std::optional<std::string> remark;
  };

  FailingCase failing_;
  Excuse excuse_;
  Worker worker_;
  // Destroying these waits for their threads, so they come after what the threads use.
  std::shared_future<Finding> shrunk_;
  std::shared_future<Step> confirmed_;
  std::shared_future<Step> diagnosed_;
  std::future<void> foreseen_;
};

}  // namespace attnfuzz
