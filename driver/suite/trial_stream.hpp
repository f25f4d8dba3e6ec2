// Runs cases on several workers at once and returns their outcomes in order. Each worker has a fixed share of
// the cases, so the result does not depend on timing even if the subject keeps state.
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
  std::string device;                 ///< It is set for the first case that each worker runs.
};

/// The case indices first, first + step, ..., below end.
struct IndexRange {
  std::int64_t first = 0;
  std::int64_t step = 1;
  std::int64_t end = 0;
};

class TrialStream {
 public:
  /// If there are `gpus`, they are assigned to the workers in turn. A worker's thread calls `on_failure` as
  /// soon as one of its cases has failed.
  TrialStream(const Subject& subject, const WorkerSettings& settings, const CaseSource& source,
              IndexRange range, int jobs, std::span<const std::string> gpus,
              std::function<void(const Trial&)> on_failure);
  TrialStream(const TrialStream&) = delete;
  TrialStream& operator=(const TrialStream&) = delete;
  ~TrialStream() { close(); }

  /// Stops the workers. Do not call next() after this.
  void close();

  /// Closes the stream, and returns the failed trials that next() has not returned yet, in order.
  std::vector<Trial> failures_ahead();

  /// Returns nothing after the last case. It rethrows any exception from running a case or stopping a worker.
  std::optional<Trial> next();

 private:
  struct Slot {
    Trial trial;
    std::exception_ptr thrown;
  };

  void work(int share);
  /// Waits until the case is within the lookahead. Returns false if the stream is closing.
  bool await_turn(std::int64_t index);

  const CaseSource& source_;
  const IndexRange range_;
  const std::function<void(const Trial&)> on_failure_;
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
