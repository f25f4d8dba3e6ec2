#include "properties/trial_stream.hpp"

#include <utility>

#include "problem/shapes.hpp"

namespace attnfuzz {
namespace {

/// How far the workers may run ahead of a slow case, or of a shrink.
constexpr std::int64_t kLookahead = 1024;

}  // namespace

TrialStream::TrialStream(const Subject& subject, const WorkerSettings& settings, const CaseSource& source,
                         IndexRange range, int jobs)
    : source_(source), range_(range), next_to_claim_(range.first), next_to_hand_back_(range.first) {
  for (int i = 0; i < jobs; ++i) workers_.push_back(std::make_unique<Worker>(subject, settings));
  for (const auto& worker : workers_) threads_.emplace_back([this, &worker] { work(*worker); });
}

TrialStream::~TrialStream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (const auto& worker : workers_) worker->cancel();
  for (std::thread& thread : threads_) thread.join();
}

std::optional<std::int64_t> TrialStream::claim() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock,
                [&] { return closing_ || next_to_claim_ - next_to_hand_back_ < kLookahead * range_.step; });
  if (closing_ || next_to_claim_ >= range_.end) return std::nullopt;
  return std::exchange(next_to_claim_, next_to_claim_ + range_.step);
}

void TrialStream::work(Worker& worker) {
  while (const auto index = claim()) {
    Slot slot{{.index = *index}};
    try {
      slot.trial.drawn = source_.at(*index);
      if (work_of(slot.trial.drawn.c) <= worker.subject().contract.max_work)
        slot.trial.outcome = worker.run(slot.trial.drawn.c);
    } catch (...) {
      slot.thrown = std::current_exception();
    }
    const bool last = slot.thrown != nullptr;
    {
      const std::scoped_lock lock(mutex_);
      done_.emplace(*index, std::move(slot));
    }
    changed_.notify_all();
    if (last) break;
  }
  worker.stop();
}

std::optional<Trial> TrialStream::next() {
  std::unique_lock lock(mutex_);
  if (next_to_hand_back_ >= range_.end) return std::nullopt;
  changed_.wait(lock, [&] { return done_.contains(next_to_hand_back_); });
  Slot slot = std::move(done_.extract(next_to_hand_back_).mapped());
  next_to_hand_back_ += range_.step;
  lock.unlock();
  changed_.notify_all();
  if (slot.thrown) std::rethrow_exception(slot.thrown);
  return std::move(slot.trial);
}

}  // namespace attnfuzz
