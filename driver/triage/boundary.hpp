// Finds where a fault begins and ends, by varying one dimension of its smallest case at a time.
#pragma once

#include "driver/triage/fault_test.hpp"
#include "properties/property.hpp"

namespace attnfuzz {

struct FoundBoundary {
  Boundary boundary;
  std::optional<Case>
      larger_failing;  ///< A somewhat larger variant that fails, with the values that make it fail.
};

/// Returns nothing if no other value could be tried.
std::optional<FoundBoundary> find_boundary(Worker& worker, const FaultTest& test, const Dimension& dimension);

}  // namespace attnfuzz
