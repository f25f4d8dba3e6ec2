// Runs cases on a subject in this process, which a crash of the subject ends. Worker does the same from
// outside.
#pragma once

#include <attnfuzz/subject.h>

#include <functional>
#include <string>

#include "harness/attention/observed.hpp"
#include "harness/memory/buffer.hpp"
#include "harness/merge/run.hpp"
#include "oracle/attention/inputs.hpp"
#include "problem/contract.hpp"
#include "problem/result/outcome.hpp"
#include "problem/result/scope.hpp"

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
};

/// The subject's own contract, or the one that leaves all unstated.
const char* contract_text_of(const AttnfuzzSubject& subject);

/// Told the index of a call when control passes to the subject, and kInHarness when it is back and its work
/// done.
using OnSubjectEntry = std::function<void(int)>;
inline constexpr int kInHarness = -1;

/// Asks for the tensors of one call. `seen` stays empty if the case ends before that call is judged.
struct Observer {
  int call = 0;
  std::optional<ObservedCall> seen;
  /// If set, it gets every call instead, and nothing else about its tensors is judged.
  std::function<void(const ObservedCall&)> other_judge;
  std::optional<MergeTensors> merge;  ///< In place of `seen`, for a merge.
};

class Runner {
 public:
  Runner(LoadedSubject subject, Contract contract, Device& device, oracle::Method method);

  /// The case must be valid. After an outcome with Fault::crash the device is unusable.
  Outcome run(const Case& c, const OnSubjectEntry& witness = [](int) {}, Observer* observer = nullptr);

  const oracle::Method& method() const { return method_; }

 private:
  class Session;

  LoadedSubject subject_;
  Contract contract_;
  Arena arena_;
  oracle::Method method_;
};

}  // namespace attnfuzz
