// Generalises one row's substitution of keys into rules, which the search for a cause then tests on every
// row.
#pragma once

#include <functional>

#include "harness/attention/logical.hpp"
#include "oracle/attention/causes/census.hpp"

namespace attnfuzz {

/// A rule for which key a kernel reads when it means another.
struct KeyMap {
  struct Key {
    std::int64_t request;
    std::int64_t position;
  };

  std::string name;
  std::string text;
  std::function<Key(Key)> source_of;
  bool only_v = false;
};

std::vector<KeyMap> key_maps_for(const oracle::Substitution& substitution, const Call& call);

/// The inputs that a kernel would read under the rule. A key that does not exist is read as the call's
/// filler.
LogicalInputs read_through(const KeyMap& map, const Call& call, const LogicalInputs& inputs);

}  // namespace attnfuzz
