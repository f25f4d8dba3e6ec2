#include "driver/triage/head_starts.hpp"

#include <utility>
#include <vector>

#include "report/text.hpp"

namespace attnfuzz {
namespace {

/// A subject whose messages name the call's sizes has as many kinds of failure as failing cases.
constexpr std::size_t kMostUnderWay = 4;
constexpr std::size_t kMostKinds = 16;

std::string kind_of(const Failure& failure) {
  if (is_numerical(failure.fault)) return "numerical";
  const bool has_message =
      failure.fault == Fault::crash || failure.fault == Fault::error || failure.fault == Fault::refusal;
  return std::string(name_of(failure.fault)) + (has_message ? report::first_line(failure.detail) : "");
}

}  // namespace

void HeadStarts::offer(FailingCase failing) {
  // A hang may be the machine's fault, and more work at once would make that likelier.
  if (failing.failure.fault == Fault::hang || excuse_(failing.c, failing.failure)) return;
  const std::string kind = kind_of(failing.failure);
  // Abandoning an investigation waits for its worker, so it happens after the lock is released.
  std::unique_ptr<Investigation> abandoned;
  const std::scoped_lock lock(mutex_);
  const auto known = under_way_.find(kind);
  if (known != under_way_.end()
          ? known->second->failing().index < failing.index
          : finished_.contains(kind) || under_way_.size() >= kMostUnderWay || finished_.size() >= kMostKinds)
    return;
  abandoned =
      std::exchange(under_way_[kind], std::make_unique<Investigation>(subject_, settings_, std::move(failing),
                                                                      excuse_, std::launch::async, foresee_));
}

std::unique_ptr<Investigation> HeadStarts::take(const FailingCase& failing) {
  std::vector<std::unique_ptr<Investigation>> passed;
  const std::scoped_lock lock(mutex_);
  finished_.insert(kind_of(failing.failure));
  for (auto at = under_way_.begin(); at != under_way_.end();) {
    if (at->second->failing().index > failing.index) {
      ++at;
      continue;
    }
    finished_.insert(at->first);
    passed.push_back(std::move(at->second));
    at = under_way_.erase(at);
  }
  for (std::unique_ptr<Investigation>& one : passed) {
    const FailingCase& own = one->failing();
    if (own.index == failing.index && own.c == failing.c && own.failure.fault == failing.failure.fault)
      return std::move(one);
  }
  return nullptr;
}

}  // namespace attnfuzz
