// What a run tested and what it left untested, which every verdict states.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "problem/result/coverage.hpp"

namespace attnfuzz {

/// The abilities of a subject that no case tests.
struct Untested {
  std::vector<std::string> parameters;  ///< These always keep their defaults.
  bool gradients = false;               ///< The subject has a backward pass.

  bool operator==(const Untested&) const = default;
};

/// The types and sizes of the calls that were judged.
struct Tested {
  EnumSet<Dtype> dtypes;
  std::set<std::pair<int, int>> head_sizes;  ///< Pairs of Q's and V's head sizes.
  std::int64_t longest_q = 0;
  std::int64_t longest_kv = 0;
  std::int64_t largest_batch = 0;

  void add(const std::vector<CallSizes>& calls) {
    for (const CallSizes& call : calls) {
      for (const auto& dtype : {call.dtype, call.input_dtype}) {
        if (dtype) dtypes.set(*dtype);
      }
      if (call.v_size > 0) head_sizes.emplace(call.quantities.at(Quantity::head_dim), call.v_size);
      for (const auto& [q, kv] : call.lengths) {
        longest_q = std::max<std::int64_t>(longest_q, q);
        if (q > 0) longest_kv = std::max<std::int64_t>(longest_kv, kv.value_or(0));
      }
      largest_batch = std::max(largest_batch, call.requests);
    }
  }

  void add(const Tested& other) {
    dtypes = dtypes | other.dtypes;
    head_sizes.insert(other.head_sizes.begin(), other.head_sizes.end());
    longest_q = std::max(longest_q, other.longest_q);
    longest_kv = std::max(longest_kv, other.longest_kv);
    largest_batch = std::max(largest_batch, other.largest_batch);
  }

  bool operator==(const Tested&) const = default;
};

/// Types, sizes and options that models commonly use, and that no case had.
struct LeftOut {
  EnumSet<Dtype> dtypes;
  std::vector<int> head_sizes;
  std::vector<int> page_sizes;
  Features features;
};

/// What the subject and its contract kept out of the run.
struct Exclusions {
  LeftOut refused;    ///< The subject refused these when it was probed.
  LeftOut unclaimed;  ///< Its contract does not claim these.
  /// The lines of its contract that narrow the cases, such as "max_kv_len 1".
  std::vector<std::string> limits;
  /// What the verdict assumes of the subject, such as its algorithm.
  std::vector<std::string> assumed;
  /// What no run checks for this operation, such as its gradients.
  std::vector<std::string> never_checked;

  LeftOut& side(bool was_probed) { return was_probed ? refused : unclaimed; }
  void add_limit(const char* key, std::int64_t value, std::int64_t usual) {
    if (value != usual) limits.push_back(std::string(key) + " " + std::to_string(value));
  }
  /// `usual` are the features whose absence is worth stating.
  void add_basic_limits(const BasicContract& contract, Features usual) {
    add_limit("max_work", contract.max_work, INT64_MAX);
    if (!contract.always.empty()) limits.push_back("always " + contract.always.text());
    if (!contract.features.has_all(usual)) limits.push_back("without " + (usual - contract.features).text());
  }
};

struct Scope {
  Tested tested;
  Untested untested;
  Exclusions excluded;
  Coverage coverage;
  std::string like;  ///< Describes the model whose shapes the run was limited to, if there is one.
};

}  // namespace attnfuzz
