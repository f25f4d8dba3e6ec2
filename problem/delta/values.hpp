// The values of a case of the delta rule. A saved case means the same numbers in every release.
#pragma once

#include <cstdint>
#include <span>

#include "problem/delta/rule.hpp"
#include "problem/tensor/layout.hpp"

namespace attnfuzz::delta {

/// With `one_hot` keys the state is a table: each token rewrites one row, and its query reads that row and
/// half of another. No token writes row 0. Errors cannot add up there, so the bound stays tight.
enum class Keys { dense, one_hot };
constexpr auto names(Keys) { return std::array{"dense", "one_hot"}; }

/// With `spikes`, one gate in eight is strong and the others are 0.
enum class Gates { even, spikes };
constexpr auto names(Gates) { return std::array{"even", "spikes"}; }

/// `steps` has only none, half and all of the largest beta. `small` stays below a sixteenth of it.
enum class Betas { uniform, steps, small };
constexpr auto names(Betas) { return std::array{"uniform", "steps", "small"}; }

/// Every element is a pure function of these, the rule, and its place. So the tokens of a sequence are the
/// same however it is cut into calls.
struct Values {
  std::uint32_t seed = 0;
  Keys keys = Keys::dense;
  float likeness = 0;  ///< The share, from 0 to 1, of a direction that all dense Q and K of a head have.
  /// About the mean of -g. No gate is below -5 times this. A negative value makes the state grow.
  float decay = 0.25F;
  Gates gates = Gates::even;
  Betas betas = Betas::uniform;
  float gain = 1;          ///< The size of V and of the generated states.
  bool zero_rows = false;  ///< One Q and K in eight are all zeros, as padding is.
  /// With the L2 norm, Q and K are so short that a wrong epsilon shows.
  bool short_rows = false;
  Filler filler = Filler::loud;

  bool operator==(const Values&) const = default;
};

/// One head of one token.
struct Place {
  int sequence = 0;
  std::int64_t position = 0;
  int head = 0;
};

// These write values that are not yet rounded to their types.
void fill_q_and_k(const Values& values, const Rule& rule, Place place, std::span<float> q,
                  std::span<float> k);
void fill_v(const Values& values, Place place, std::span<float> v);
void fill_gate(const Values& values, const Rule& rule, Place place, std::span<float> g);
float beta_at(const Values& values, const Rule& rule, Place place);
float a_log_of(const Values& values, const Rule& rule, int head);
void fill_dt_bias(const Values& values, int head, std::span<float> bias);
/// Writes one head of a state that no earlier call has left. `owner` is a slot, or else a sequence's id.
void fill_state(const Values& values, std::int64_t owner, int head, std::span<float> state);

}  // namespace attnfuzz::delta
