// What a run tested and what it left untested, which every verdict states.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "problem/case.hpp"
#include "problem/feature.hpp"

namespace attnfuzz {

/// What a subject can do that no case asks of it.
struct Untested {
  std::vector<std::string> parameters;  ///< These always keep their defaults.
  bool gradients = false;               ///< The subject has a backward pass.

  bool operator==(const Untested&) const = default;
};

/// The types and sizes of the calls that were judged.
struct Tested {
  EnumSet<Dtype> dtypes;
  std::set<std::pair<int, int>> head_sizes;  ///< Of Q and K, and of V.
  std::int64_t longest_q = 0;
  std::int64_t longest_kv = 0;
  std::int64_t largest_batch = 0;

  void add(const Call& call) {
    dtypes.set(call.dtype);
    if (call.fp8) dtypes.set(call.fp8->dtype);
    head_sizes.emplace(call.heads.qk_size, call.heads.v_size);
    for (const Request& request : call.requests) {
      if (request.q_len == 0) continue;
      longest_q = std::max<std::int64_t>(longest_q, request.q_len);
      longest_kv = std::max<std::int64_t>(longest_kv, request.kv_len);
    }
    largest_batch = std::max<std::int64_t>(largest_batch, std::ssize(call.requests));
  }

  void add(const Case& c) {
    for (const Call& call : c.calls) add(call);
    if (c.split) largest_batch = std::max<std::int64_t>(largest_batch, std::ssize(c.split->requests));
    if (!c.merge) return;
    dtypes.set(c.merge->dtype);
    head_sizes.emplace(c.merge->head_dim, c.merge->head_dim);
    longest_q = std::max<std::int64_t>(longest_q, c.merge->tokens);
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
  std::vector<std::string>
      limits;  ///< The lines of its contract that narrow the cases, such as "max_kv_len 1".
};

struct Scope {
  Tested tested;
  Untested untested;
  Exclusions excluded;
};

}  // namespace attnfuzz
