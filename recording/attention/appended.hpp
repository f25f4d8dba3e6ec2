// Reads the new keys and the rotary tables of flash_attn_with_kvcache. docs/reference/judge-serving.md gives
// the rules.
#pragma once

#include "oracle/attention/inputs.hpp"
#include "problem/attention/rotary.hpp"
#include "recording/attention/lengths.hpp"

namespace attnfuzz::recording {

struct Arrangement;

/// The keys and values that a call appends. They are the last of each request's keys.
struct Appended {
  Grid k;
  Grid v;
  Places places;  ///< Where each request's new tokens lie in those two.
  std::optional<Rotary> rotary;
  Array cos;  ///< Each is [positions, rotary size / 2].
  Array sin;
};

/// Returns nothing for a call without new keys. Throws an Error for a shape that does not suit the call.
std::optional<Appended> find_appended(const TensorsByRole& tensors, const Settings& settings,
                                      Arrangement& call);

struct AppendedOutcome {
  bool is_q_rotated = false;  ///< As in Semantics.
  std::string wrong_cache;    ///< Describes the first new row that is stored wrongly, if there is one.
};

/// Rotates the requests' Q. Then it judges the new rows in their K and V or, if the cache was saved before
/// the call, puts them there. New memory is added to `kept`.
AppendedOutcome apply_appended(const Arrangement& call, const Settings& settings,
                               std::span<oracle::RequestInputs> requests, std::vector<Bytes>& kept,
                               Notes& notes);

}  // namespace attnfuzz::recording
