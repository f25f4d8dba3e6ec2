// Runs cases on several workers at once and hands back their outcomes in order. Each worker has a fixed share
// of the cases, so not even a subject that keeps state makes the result depend on timing.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "harness/worker/worker.hpp"
#include "properties/case_source.hpp"

namespace attnfuzz {

struct Trial {
  std::int64_t index = 0;
  DrawnCase drawn;
  std::optional<Outcome> outcome;     ///< Unset if the case is too large, or outside the contract.
  std::vector<std::int64_t> earlier;  ///< For a failure: the cases that the same process had run before.
};

/// The case indices first, first + step, ..., below end.
struct IndexRange {
  std::int64_t first = 0;
  std::int64_t step = 1;
  std::int64_t end = 0;
};

class TrialStream {
 public:
  /// The workers take the `gpus` in turn, if there are any.
  TrialStream(const Subject& subject, const WorkerSettings& settings, const CaseSource& source,
              IndexRange range, int jobs, std::span<const std::string> gpus);
  TrialStream(const TrialStream&) = delete;
  TrialStream& operator=(const TrialStream&) = delete;
  ~TrialStream() { close(); }

  /// Stops the workers. There is no next() after this.
  void close();

  /// Closes the stream, and returns the trials that workers had seen fail ahead of their turn, in order.
  std::vector<Trial> failures_ahead();

  /// Nothing after the last. Throws what running that case, or stopping the workers after the last, threw.
  std::optional<Trial> next();

 private:
  struct Slot {
    Trial trial;
    std::exception_ptr thrown;
  };

  void work(int share);
  /// Waits until the case is not too far ahead. False if it is not to be run.
  bool await_turn(std::int64_t index);

  const CaseSource& source_;
  const IndexRange range_;
  std::mutex mutex_;
  std::condition_variable changed_;

  std::int64_t next_to_hand_back_;
  bool closing_ = false;
  std::exception_ptr thrown_at_end_;
  std::map<std::int64_t, Slot> done_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::thread> threads_;
};

}  // namespace attnfuzz
