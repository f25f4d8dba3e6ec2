// Failures that a gate accepts, each matched by a condition on the case. See docs/reference/gate-file.md.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "problem/case.hpp"
#include "problem/result/outcome.hpp"
#include "support/field.hpp"

namespace attnfuzz {

/// A set of integers: those that are listed or, if none are, those from `min` to `max`.
struct Numbers {
  std::vector<std::int64_t> listed;
  std::int64_t min = 0;
  std::int64_t max = INT64_MAX;

  bool has(std::int64_t number) const;
};

/// A condition holds for a call if all its parts do. Both lengths must match in the same request.
struct Condition {
  Features features;
  Features without;
  EnumSet<Dtype> dtypes;  ///< An empty set matches anything.
  std::vector<std::pair<Quantity, Numbers>> quantities;

  /// Whether the condition holds for one call of the case.
  bool holds_for(const Case& c, int call) const;
  /// Whether it holds for any call of the case.
  bool holds_for(const Case& c) const;
};

struct KnownFailure {
  std::string subject;  ///< If this is empty, it applies to every subject.
  std::string reason;
  EnumSet<Fault> faults;  ///< An empty set matches anything.
  Condition when;

  /// The condition must hold for the call that failed. If no single call is at fault, it must hold for all.
  bool excuses(const Case& c, const Failure& failure) const;
};

/// Throws an Error that names the field.
KnownFailure read_known_failure(const Field& field);

}  // namespace attnfuzz
