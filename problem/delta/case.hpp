// A case of the gated delta rule or KDA: calls that pass states on. See docs/reference/delta-rule.md.
#pragma once

#include <string>

#include "problem/delta/values.hpp"
#include "problem/operation.hpp"

namespace attnfuzz::delta {

/// What stays the same for all calls of one layer.
struct Model {
  Dtype dtype = Dtype::bf16;  ///< The type of Q, K, V and the output.
  Heads heads;
  Rule rule;
  bool narrow_gate = false;   ///< g has Q's type, and not fp32.
  bool wide_beta = false;     ///< Beta is fp32, and not of Q's type.
  bool narrow_state = false;  ///< States have Q's type, and not fp32.
  bool v_first = false;       ///< A state is stored as [V, K].

  Dtype state_dtype() const { return narrow_state ? dtype : Dtype::fp32; }
  std::int64_t state_size() const { return std::int64_t{heads.v} * heads.k_size * heads.v_size; }
  bool operator==(const Model&) const = default;
};

inline constexpr int kNoSlot = -1;

/// The tokens that one sequence has in one call. It starts from the state that the subject last left in its
/// slot or, without a pool, for its id. If there is none, the state is generated.
struct Sequence {
  int id = 0;
  int start = 0;  ///< The position of its first token.
  int len = 1;
  bool is_new = false;  ///< It starts from a state of zeros.
  /// With a pool: its row of the table of slots.
  std::vector<int> slots;
  int accepted = 1;  ///< It starts from slots[accepted - 1].

  int first_slot() const { return slots.at(accepted - 1); }
  /// Such a sequence only fills a batch. Its output is unspecified, and it changes no state.
  bool is_padding() const { return !slots.empty() && first_slot() == kNoSlot; }
  bool operator==(const Sequence&) const = default;
};

/// The states lie in one tensor, which the subject updates in place.
struct Pool {
  int slots = 1;
  std::int64_t pad = 0;  ///< The unused elements after each slot.
  /// If this is 0, a sequence has one slot, which gets its final state. Otherwise it has this many, and the
  /// state after its token t goes to slot t of them.
  int drafts = 0;
  /// The subject is told which sequences are new. Otherwise their slots are cleared before the call.
  bool has_initial_state = false;

  int width() const { return std::max(drafts, 1); }
  bool operator==(const Pool&) const = default;
};

enum class Tensor { q, k, v, g, beta, out };
constexpr auto names(Tensor) { return std::array{"q", "k", "v", "g", "beta", "out"}; }

struct Call {
  Model model;
  std::vector<Sequence> sequences;
  bool packed =
      false;  ///< The batch axis has one entry, and cu_seqlens divides it. If not, lengths are equal.
  // A call with a pool has both of these.
  bool initial_state = false;
  bool final_state = false;
  std::optional<Pool> pool;
  Values values;
  std::array<Layout, names(Tensor{}).size()> layouts;
  Guard guard{};
  Launch launch{};  ///< It is never `graph`.

  Layout& layout(Tensor tensor) { return layouts.at(static_cast<std::size_t>(tensor)); }
  const Layout& layout(Tensor tensor) const { return layouts.at(static_cast<std::size_t>(tensor)); }
  Dtype dtype_of(Tensor tensor) const;
  std::int64_t tokens() const;
  int longest() const;
  std::int64_t slot_stride() const { return model.state_size() + (pool ? pool->pad : 0); }
  bool operator==(const Call&) const = default;
};

struct Case {
  std::vector<Call> calls;

  bool operator==(const Case&) const = default;
};

inline constexpr int kMostCalls = 256;
inline constexpr int kMostSequences = 1 << 17;
inline constexpr int kMostTokens = 1 << 22;  ///< In one call.
inline constexpr int kMostHeads = 1 << 10;
inline constexpr int kMostDrafts = 64;
inline constexpr int kLargestSize = 512;
/// The limit on each tensor, and on the states of a call that are in use.
inline constexpr std::int64_t kMostElements = std::int64_t{1} << 28;
inline constexpr std::int64_t kLargestPool = std::int64_t{1} << 33;  ///< In elements.
/// A pool of at least this many elements has offsets that do not fit 32 bits.
inline constexpr std::int64_t kFarOffset = std::int64_t{1} << 31;

/// The axes are batch, token and head, and then column unless a head has one number.
std::vector<Axis> axes_of(const Model& model, Tensor tensor);
Geometry geometry_of(const Call& call, Tensor tensor);

/// A state that a sequence must leave: the one after so many of its tokens, at this index of `final_state`.
struct Store {
  int after = 0;
  std::int64_t index = 0;
};
std::vector<Store> stores_of(const Call& call, std::size_t sequence);

Features features_used(const Call& call);
std::int64_t work_of(const Call& call);

// problem/case.hpp describes these.
void members(Members& root, Case& c);
void validate(const Case& c);
Features features_used(const Case& c);
std::int64_t work_of(const Case& c);
std::vector<CallSizes> sizes_of(const Case& c);
std::vector<std::string> describe(const Case& c);
std::vector<Configuration> configurations_in(const Case& c);

/// Such as "2 heads of 64, bf16, a gate per channel, L2 norm".
std::string describe(Dtype dtype, const Heads& heads, const Rule& rule);
/// Such as "3 sequences of 5, 0 and 64 tokens".
std::string describe_lengths(const std::vector<int>& lengths);

}  // namespace attnfuzz::delta
