#include "driver/suite/trial_stream.hpp"

#include <deque>
#include <utility>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

/// The number of cases that the workers may run ahead while one case is slow or is being shrunk.
constexpr std::int64_t kLookahead = 1024;

/// The number of earlier cases that are remembered, for failures that depend on an earlier call.
constexpr std::size_t kRemembered = 1024;

}  // namespace

TrialStream::TrialStream(const Subject& subject, const WorkerSettings& settings, const CaseSource& source,
                         IndexRange range, int jobs, std::span<const std::string> gpus,
                         std::function<void(const Trial&)> on_failure)
    : source_(source), range_(range), on_failure_(std::move(on_failure)), next_to_hand_back_(range.first) {
  for (int i = 0; i < jobs; ++i) {
    WorkerSettings own = settings;
    if (!gpus.empty()) own.gpu = gpus[i % gpus.size()];
    workers_.push_back(std::make_unique<Worker>(subject, std::move(own)));
  }
  for (int i = 0; i < jobs; ++i) threads_.emplace_back([this, i] { work(i); });
}

void TrialStream::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (const auto& worker : workers_) worker->cancel();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

std::vector<Trial> TrialStream::failures_ahead() {
  close();
  std::vector<Trial> failed;
  for (auto& [index, slot] : std::exchange(done_, {})) {
    if (slot.trial.outcome && slot.trial.outcome->failure) failed.push_back(std::move(slot.trial));
  }
  return failed;
}

bool TrialStream::await_turn(std::int64_t index) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closing_ || index - next_to_hand_back_ < kLookahead * range_.step; });
  return !closing_;
}

void TrialStream::work(int share) {
  Worker& worker = *workers_[share];
  std::deque<std::int64_t> history;
  bool thrown = false;
  bool has_run = false;
  for (std::int64_t index = range_.first; !thrown && index < range_.end; index += range_.step) {
    // Cases of one configuration go to one worker, so that the subject compiles it only once.
    if (source_.run_of(index).value_or(index / range_.step) % std::ssize(workers_) != share) continue;
    if (!await_turn(index)) break;
    Slot slot{{.index = index}};
    Trial& trial = slot.trial;
    try {
      trial.drawn = source_.at(index);
      if (worker.affords(trial.drawn.c) && !violation(worker.subject().contract, trial.drawn.c)) {
        if (!std::exchange(has_run, true)) trial.device = worker.device_name();
        worker.set_hurried(trial.drawn.is_large);
        trial.outcome = worker.run(trial.drawn.c);
        if (trial.outcome->failure) {
          trial.earlier.assign(history.begin(), history.end());
          on_failure_(trial);
        }
        history.push_back(index);
        if (trial.outcome->ends_worker() || trial.outcome->may_leave_cuda_error()) {
          worker.stop();
          history.clear();
        }
        if (history.size() > kRemembered) history.pop_front();
      }
    } catch (...) {
      slot.thrown = std::current_exception();
      thrown = true;
    }
    {
      const std::scoped_lock lock(mutex_);
      done_.emplace(index, std::move(slot));
    }
    changed_.notify_all();
  }
  try {
    worker.stop();
  } catch (const Error&) {
    const std::scoped_lock lock(mutex_);
    thrown_at_end_ = std::current_exception();
  }
}

std::optional<Trial> TrialStream::next() {
  if (next_to_hand_back_ >= range_.end) {
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
    if (thrown_at_end_) std::rethrow_exception(thrown_at_end_);
    return std::nullopt;
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_.contains(next_to_hand_back_); });
  Slot slot = std::move(done_.extract(next_to_hand_back_).mapped());
  next_to_hand_back_ += range_.step;
  lock.unlock();
  changed_.notify_all();
  if (slot.thrown) std::rethrow_exception(slot.thrown);
  return std::move(slot.trial);
}

}  // namespace attnfuzz
