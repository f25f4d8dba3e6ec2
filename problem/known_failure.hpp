// Failures that a gate accepts for now, each matched by a condition on the case. See docs/gate-in-ci.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "problem/case.hpp"
#include "problem/field.hpp"
#include "problem/outcome.hpp"

namespace attnfuzz {

enum class Quantity { q_len, kv_len, batch, q_heads, kv_heads, group, head_dim, page_size, splits };
constexpr auto names(Quantity) {
  return std::array{"q_len", "kv_len",   "batch",     "q_heads", "kv_heads",
                    "group", "head_dim", "page_size", "splits"};
}

/// Whole numbers: those listed, or else those in a range.
struct Numbers {
  std::vector<std::int64_t> listed;
  std::int64_t min = 0;
  std::int64_t max = INT64_MAX;

  bool has(std::int64_t number) const;
};

/// Holds for a case if all its parts hold for one call, and those about lengths for one request of that call.
struct Condition {
  Features features;
  Features without;
  EnumSet<Dtype> dtypes;  ///< Empty is any.
  std::vector<std::pair<Quantity, Numbers>> quantities;

  bool holds_for(const Case& c) const;
};

struct KnownFailure {
  std::string subject;  ///< Empty is every subject.
  std::string reason;
  EnumSet<Fault> faults;  ///< Empty is any.
  Condition when;

  bool excuses(const Case& c, const Failure& failure) const {
    return (faults.empty() || faults.has(failure.fault)) && when.holds_for(c);
  }
};

/// Throws an Error that names the field.
KnownFailure read_known_failure(const Field& field);

}  // namespace attnfuzz
