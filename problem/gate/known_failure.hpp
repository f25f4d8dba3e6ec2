// Failures that a gate accepts for now, each matched by a condition on the case. See
// docs/guides/gate-in-ci.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "problem/case.hpp"
#include "problem/result/outcome.hpp"
#include "support/field.hpp"

namespace attnfuzz {

/// Whole numbers: those listed, or else those in a range.
struct Numbers {
  std::vector<std::int64_t> listed;
  std::int64_t min = 0;
  std::int64_t max = INT64_MAX;

  bool has(std::int64_t number) const;
};

/// Holds for a call if all its parts do, those about lengths for one and the same request.
struct Condition {
  Features features;
  Features without;
  EnumSet<Dtype> dtypes;  ///< Empty is any.
  std::vector<std::pair<Quantity, Numbers>> quantities;

  /// Whether the condition holds for one call of the case.
  bool holds_for(const Case& c, int call) const;
  /// The same for any of its calls.
  bool holds_for(const Case& c) const;
};

struct KnownFailure {
  std::string subject;  ///< Empty is every subject.
  std::string reason;
  EnumSet<Fault> faults;  ///< Empty is any.
  Condition when;

  /// The condition must hold for the call that failed or, where calls are compared, for all.
  bool excuses(const Case& c, const Failure& failure) const;
};

/// Throws an Error that names the field.
KnownFailure read_known_failure(const Field& field);

}  // namespace attnfuzz
