// One case on one subject in this process. This holds what is the same for every operation: streams, graphs,
// repeats of a first launch, and turning a verdict into a fault.
#pragma once

#include <any>

#include "harness/memory/guarded_tensors.hpp"
#include "harness/own_scores.hpp"
#include "oracle/method.hpp"
#include "problem/result/cause.hpp"
#include "problem/result/scope.hpp"
#include "support/error.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz {

struct LoadedSubject {
  const AttnfuzzSubject* entry = nullptr;
  void (*seed_schedule)(std::uint64_t) = nullptr;  ///< Set for kernels on the CPU back end.
  /// Optional: whether the subject has run a compiler or an autotuner since it was last asked.
  std::function<bool()> has_tuned;
  std::string device_name;  ///< Where the work is really done, if the subject knows better than the harness.
  bool amendable = false;   ///< As in Listing.
  Untested untested;
  bool has_default_budget = false;  ///< As in Listing.
  OwnScoresFor own_scores;          ///< Most subjects have none.
};

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Calls one step of a subject. Throws a SubjectFault for anything but success, or OutOfMemory.
void invoke(const char* name, const std::function<AttnfuzzStatus(AttnfuzzReason*)>& step);

/// This gets the call's index when control passes to the subject, and kInHarness when its work is done.
using OnSubjectEntry = std::function<void(int)>;
inline constexpr int kInHarness = -1;

/// Lets a caller see the tensors of a case. The `std::any` values hold a type of the operation's own.
struct Observer {
  int call = -1;
  std::any seen;  ///< The tensors of that call. It stays empty if the case ends before the call is judged.
  /// If set, this gets the tensors of every call instead, and nothing about them is judged.
  std::function<void(const std::any&)> other_judge;
  /// If set, the case is only rehearsed: this sees each call's inputs in place, and no output is read back.
  std::function<void(const GuardedTensors&)> rehearse;
  /// If set, it gets the images of each call's memory, for another process to judge.
  std::vector<std::string>* saved_images = nullptr;
  /// If set, the subject does not run, and these images are judged as what it left.
  std::optional<std::span<const std::string>> images;
};

/// The calls that a worker has kept for the search for a cause, with the failing one first.
using Observations = std::multimap<Purpose, std::any>;

/// What an operation does for one launch of the subject.
struct Steps {
  std::function<void()> run;                ///< A graph captures this.
  std::function<void(bool is_last)> judge;  ///< Takes the outputs and judges them.
  std::function<void()> plan = [] {};       ///< This runs before `run`, and before each replay of a graph.
  std::function<void()> before_upload = [] {};
};

struct Session {
  const LoadedSubject& loaded;
  Arena& arena;
  oracle::Method method;
  const OnSubjectEntry& on_entry;
  Observer& observer;
  CaseCost& cost;
  const AttnfuzzSubject& subject = *loaded.entry;
  Device& device = arena.device();

  Outcome outcome;
  int call = 0;                    ///< The index of the call that is running.
  std::optional<int> last_tuned;   ///< The last call during which a compiler or an autotuner ran.
  std::function<void()> teardown;  ///< If set, it ends the case unless the subject has crashed.

  /// Uploads the tensors, runs the subject, downloads them, and judges. The stream must have been selected. A
  /// graph is captured unless `is_replay` is set.
  void launch(const GuardedTensors& tensors, Launch how, const Steps& steps, bool is_replay = false);
  void note_tuning();

  /// Returns the result of `work`, whose time counts as the oracle's.
  auto as_oracle(const auto& work) {
    const Stopwatch watch;
    auto result = work();
    cost.oracle_seconds += watch.seconds();
    return result;
  }

  /// Keeps the tensors that `make` returns if the observer asked for this call.
  void offer(const std::function<std::any()>& make) const {
    if (observer.call == call) observer.seen = make();
  }
};

/// Builds the fault for a mismatch in one of the outputs. `token` is its index on that tensor's token axis.
/// `exact` holds the row's exact values if the whole row is at fault.
SubjectFault fault_at(const Mismatch& mismatch, std::string detail, const GuardedTensors& tensors,
                      std::int64_t token, std::vector<double> exact = {});
/// An element with an infinite bound passes any comparison, so this checks separately that all were written.
void check_written(const DenseTensor& output, Fault fault);

}  // namespace attnfuzz
