#pragma once

#include <functional>

#include "problem/contract.hpp"
#include "problem/result/outcome.hpp"
#include "properties/run_scale.hpp"

namespace attnfuzz {

/// The cost model for shrinking. Costs count against a fixed budget, so the result does not depend on timing.
struct ShrinkCosts {
  int per_run = 0;  ///< A fixed cost that is added to each case's own.
  Speed speed = Speed::gpu;
  int per_crash = 50;  ///< The cost of replacing a worker.
};

struct Shrunk {
  Case smallest;
  Failure failure;
  int runs = 0;
  bool finished = true;  ///< False if the search ran out of effort or was interrupted.
};

/// This is called before each run, with the case and a function that lists up to so many of the cases that
/// follow if it passes. The caller may run them all at once, and keep the outcomes for when they are asked
/// for.
using LookAhead = std::function<void(const Case&, const std::function<std::vector<Case>(std::size_t)>&)>;

/// Searches for the simplest case that fails with the same kind of fault. A case inside the contract stays
/// inside. Effort is counted in runs and work, not time, so the result is the same on any machine. If `run`
/// throws Interrupted, returns the simplest so far.
Shrunk shrink(const Case& failing, const Failure& failure, const Contract& contract,
              const std::function<Outcome(const Case&)>& run, const ShrinkCosts& costs = {},
              const LookAhead& look_ahead = nullptr);

}  // namespace attnfuzz
