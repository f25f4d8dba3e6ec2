// The values of Q, K and V. An element is a pure function of the pattern, the tensor, the sequence, the
// position, the head and the column, so dropping a request, chunking it or moving a page leaves all other
// values alone. These functions are part of the case format: a saved case means the same numbers in every
// release.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "support/enums.hpp"
#include "support/mix_bits.hpp"

namespace attnfuzz {

/// The pattern of the scores that Q and K produce. docs/reference/case-format.md defines each.
enum class ScorePattern { normal, peaked, flat, rising, falling, far_below, far_apart, needle, comb };
constexpr auto names(ScorePattern) {
  return std::array{"normal",    "peaked",    "flat",   "rising", "falling",
                    "far_below", "far_apart", "needle", "comb"};
}

enum class ValuePattern { normal, stripes, probe, spelled, one_sign };
constexpr auto names(ValuePattern) { return std::array{"normal", "stripes", "probe", "spelled", "one_sign"}; }

struct Values {
  std::uint32_t seed = 0;
  ScorePattern scores = ScorePattern::normal;
  float score_gain = 1;
  int needle = 0;  ///< The position of the key that gets nearly all the weight.
  ValuePattern v = ValuePattern::normal;
  float v_gain = 1;
  std::vector<int> probes;  ///< With n entries, column c shows the key at probes[c % n] + c / n.
  float k_gain = 1;         ///< Lets K fill the range of an FP8 type.

  bool operator==(const Values&) const = default;
};

/// One head of one token.
struct RowId {
  int sequence = 0;
  std::int64_t position = 0;  ///< Negative for a query that lies before the first key.
  int head = 0;
};

// Each writes one value per column, not yet rounded to the tensor's type.
void fill_q(const Values& values, RowId row, std::span<float> columns);
void fill_k(const Values& values, RowId row, std::span<float> columns);
void fill_v(const Values& values, RowId row, std::span<float> columns);

// These are for absorbed MLA, where K starts with the `latent` columns of V. Those columns follow V's
// pattern, and only the other columns make the scores, unless both patterns are random.
void fill_absorbed_q(const Values& values, RowId row, std::size_t latent, std::span<float> columns);
void fill_absorbed_k(const Values& values, RowId row, std::size_t latent, std::span<float> columns);
inline bool scores_use_latent(const Values& values) {
  return values.v == ValuePattern::normal && values.scores <= ScorePattern::peaked;
}

}  // namespace attnfuzz
