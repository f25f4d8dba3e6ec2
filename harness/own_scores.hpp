#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

namespace attnfuzz {

/// What a subject does to the scores of every call, beyond the call's own options, as with FlexAttention's
/// mods.
struct OwnScores {
  using Shape = std::array<std::int64_t, 4>;  ///< Requests, query rows, heads and keys.

  double gain = 1;  ///< It multiplies the call's scale.
  double cap = 0;
  Shape shape{1, 1, 1, 1};  ///< An axis of size 1 is broadcast.
  std::vector<float> bias{0};
};

using OwnScoresFor = std::function<OwnScores(const OwnScores::Shape&)>;

}  // namespace attnfuzz
