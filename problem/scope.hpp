// What a run tested and what it left untested, which every verdict states.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "problem/case.hpp"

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

  bool operator==(const Tested&) const = default;
};

struct Scope {
  Tested tested;
  Untested untested;
};

}  // namespace attnfuzz
