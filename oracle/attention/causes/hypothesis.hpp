// A fault model is one kind of mistake. A hypothesis assumes one or two, with values for their parameters.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/explain.hpp"

namespace attnfuzz::oracle {

/// The row that a fault model is being applied to.
struct Site {
  const Semantics& semantics;  ///< With the faults' `on_call` changes applied.
  const Options& meant;
  std::span<const RequestInputs> requests;
  RowId id;
  std::int64_t packed_row = 0;
  double value = 0;  ///< The fault model's parameter.

  const RequestInputs& request() const { return requests[id.request]; }
  std::int64_t own() const { return position(semantics.options, request(), id.row); }
  std::int64_t steps() const { return std::llround(value); }
};

/// The first and last key that a row may see, before they are clamped to the keys that exist.
struct Edges {
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::optional<std::int64_t> in_chunk;  ///< If set, the row sees only the chunk that holds this position.
};

/// The part of attention that a fault model changes. Two models with the same aspect are never paired.
enum class Aspect {
  alignment,
  mask_position,
  left_edge,
  right_edge,
  chunk,
  scale,
  cap,
  temperature,
  temperature_position,
  alibi_slope,
  alibi_position,
  alibi_order,
  sinks,
  dense_mask,
  kv_head,
  lse_base,
  lse_shift,
  empty_lse,
  inputs,
  arithmetic,
};

/// The meaning of a fault model's parameter, which decides how it is fitted.
enum class Number {
  none,
  edge,      ///< Moves edges of the mask right by this many keys.
  window,    ///< Moves the mask's left edge left by this many keys.
  position,  ///< Is added to the row's position.
  factor,
  offset,  ///< Is added to the log-sum-exp.
};

/// One kind of mistake. It acts through whichever of the three `on_` functions and `other_inputs` are set.
struct FaultModel {
  std::string name;
  Aspect aspect = Aspect::inputs;
  std::string text;  ///< A model with a parameter uses `describe` instead.
  std::function<void(Semantics&)> on_call;
  std::function<void(const Site&, Edges&)> on_edges;
  std::function<void(const Site&, RowRule&)> on_rule;
  int other_inputs = -1;

  Number number = Number::none;
  std::function<std::string(double)> describe;  ///< Takes the reported value.
  double origin = 0;                            ///< The reported value is origin + unit · parameter.
  double unit = 1;
  double least = -kInfinity;
  bool is_length = false;  ///< The fault limits the KV length, so all rows of a request have the same edge.

  bool is_mask_shift() const { return aspect == Aspect::mask_position && number == Number::edge; }
  bool is_position_shift() const { return aspect == Aspect::mask_position && number == Number::position; }
  bool is_whole() const { return number != Number::factor && number != Number::offset; }
};

/// Returns the fault models that could affect the call, in the order in which they are applied.
std::vector<FaultModel> fault_models_for(const Evidence& call);

/// Returns the end of that list: the steps of coarser arithmetic that a contract could declare.
std::vector<FaultModel> arithmetic_faults(const Semantics& semantics,
                                          std::span<const RequestInputs> requests);

struct Change {
  const FaultModel* fault = nullptr;
  double value = 0;
};

/// The changes are in the same order as the list of fault models.
using Hypothesis = std::vector<Change>;

/// The shift of the whole mask. A window that is paired with it sets its edge from the unshifted position.
inline double mask_shift_of(const Hypothesis& hypothesis) {
  for (const auto& [fault, value] : hypothesis) {
    if (fault->is_mask_shift()) return value;
  }
  return 0;
}

/// A call as a hypothesis would compute it. It sees later changes to that hypothesis's parameters.
class CallUnderHypothesis {
 public:
  /// `first_rows` has the packed index of each request's first row.
  CallUnderHypothesis(const Evidence& call, std::span<const std::int64_t> first_rows,
                      const Hypothesis& hypothesis);

  const Semantics& semantics() const { return semantics_; }
  int other_inputs() const { return other_inputs_; }
  const RequestInputs& request(std::int64_t index) const { return requests_[index]; }

  /// The visible keys. Neither end of the range decreases when an edge moves right.
  KeyRange keys(const RowId& id) const;
  /// Members that have no effect are reset, so two hypotheses that treat a row alike give equal rules.
  RowRule rule(const RowId& id) const;

 private:
  Site site(const RowId& id, const Change& change) const {
    return {semantics_, meant_, requests_, id, first_rows_[id.request] + id.row, change.value};
  }

  const Hypothesis& hypothesis_;
  std::span<const std::int64_t> first_rows_;
  const Options& meant_;
  Semantics semantics_;
  std::span<const RequestInputs> requests_;
  int other_inputs_ = -1;
};

}  // namespace attnfuzz::oracle
