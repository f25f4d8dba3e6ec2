// Runs cases with the subject in a separate process, so that a crash or a hang becomes an Outcome.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "harness/worker/fork_server.hpp"
#include "harness/worker/process.hpp"
#include "harness/worker/protocol.hpp"
#include "harness/worker/sanitizer.hpp"
#include "harness/worker/separate_judge.hpp"
#include "problem/contract.hpp"
#include "problem/result/outcome.hpp"
#include "support/error.hpp"

namespace attnfuzz {

/// Describes a subject for workers to load. The parent itself never loads it, and never initialises CUDA.
struct Subject {
  std::string label;  ///< Its name on a command line.
  std::string summary;
  std::string library;
  int index = 0;
  DeviceKind device = DeviceKind::cpu;
  Contract contract;
  Command worker;          ///< Starts a process that can load it, if WorkerSettings::command cannot.
  bool amendable = false;  ///< As in Listing.
  Untested untested;
  bool has_default_budget = false;  ///< As in Listing.
  std::string remark;               ///< Every report on the subject must include this.
  /// The seconds of its slowest finished call in any worker. This estimates how long its compiler can take.
  std::shared_ptr<std::atomic<double>> slowest = std::make_shared<std::atomic<double>>(0);
  GpuInfo gpu;                        ///< It is set if the subject runs on a GPU.
  std::shared_ptr<ForkServer> forks;  ///< If set, workers are copies of its process.
  bool is_untrusted = false;          ///< A SeparateJudge gives the verdict on each of its cases.
};

struct WorkerSettings {
  Command command;  ///< Starts a process that calls serve().
  oracle::Method method;
  /// A call that takes longer than this counts as a hang. Large cases get more time.
  double hang_seconds = 10;
  Sanitizer sanitizer = Sanitizer::none;  ///< This applies only to subjects on a GPU.
  /// The most processes that may work ahead. If loading is slow, they load in advance once the worker has
  /// restarted. Probing has them compile the calls that it will try.
  int standbys = 0;
  std::string gpu;  ///< A value for CUDA_VISIBLE_DEVICES. If it is empty, the first visible GPU is used.
};

/// Returns the settings with as many standbys as a run with this many jobs may have.
inline WorkerSettings with_standbys(WorkerSettings settings, int jobs) {
  constexpr int kMostStandbys = 7;
  settings.standbys = std::min(jobs - 1, kMostStandbys);
  return settings;
}

/// A worker died in the harness's code after it had run the subject, which may have damaged its heap.
struct DiedAfterSubject : Error {
  using Error::Error;
};

/// Only one thread may use a Worker at a time. It starts its process on demand, and after a crash or a hang.
class Worker {
 public:
  Worker(Subject subject, WorkerSettings settings);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  const Subject& subject() const { return subject_; }
  const WorkerSettings& settings() const { return settings_; }
  const std::string& device_name();
  /// Applies to the following runs. See oracle::Method::is_hurried.
  void set_hurried(bool is_hurried) { settings_.method.is_hurried = is_hurried; }
  /// Likewise for oracle::Method::judges.
  void set_judging(bool judges) { settings_.method.judges = judges; }

  /// The case must be valid. `patience` scales the time after which a call hangs. Below 1 it marks a run of a
  /// search, whose mismatch is not confirmed in multiprecision. Throws an Error for a
  /// problem that is not the subject's fault, and may throw Interrupted.
  Outcome run(const Case& c, double patience = 1);

  /// Like run(), but the process keeps one call's tensors until explain(), the next failing call or its exit.
  Outcome observe(const Case& c, int call, Purpose purpose);
  Explanation explain();

  /// The contract's max_work, or less under a sanitizer.
  std::int64_t most_work() const;
  /// Whether the case is small enough for the contract's max_work, and for a sanitizer.
  bool affords(const Case& c) const;

  /// Makes the next run start in a fresh process. Throws an Error if a sanitizer had something left to
  /// report.
  void stop();

  /// Makes the current run and all later ones throw Interrupted. Any thread may call it.
  void cancel() { cancelled_ = true; }

 private:
  int prepare_ahead(int count) const;
  void start();
  void end_in_background(double grace);
  std::unique_ptr<Process> launch();
  bool is_sanitized() const {
    return settings_.sanitizer != Sanitizer::none && subject_.device == DeviceKind::cuda;
  }
  double time_limit(const Case& c, double patience) const;
  ObserveRequest request_for(const Case& c, bool confirms) const;
  Outcome run(const Case& c, double patience, const ObserveRequest& request);
  Outcome outcome_of(const Case& c, double patience, const ObserveRequest& request);
  void examine_output(Outcome& outcome);
  CaseAnswer await_answer(const Case& c, double patience, const Message& request);

  Subject subject_;
  WorkerSettings settings_;
  std::string device_name_;
  std::atomic<bool> cancelled_ = false;
  std::unique_ptr<Process> process_;
  std::deque<std::unique_ptr<Process>> standbys_;
  std::optional<SeparateJudge> judge_;
  std::future<void> ending_;
  int starts_ = 0;
};

/// Has a worker load the library. Throws an Error that says what is wrong with it.
std::vector<Listing> list_library(const Command& command, const std::string& library);

/// Has a worker open the GPU. Throws an Error that says why there is none.
GpuInfo probe_gpu(const Command& command, const std::string& gpu = "");

}  // namespace attnfuzz
