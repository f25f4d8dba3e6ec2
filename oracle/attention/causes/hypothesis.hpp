// Other readings of a call: what a kernel with one or two mistakes would compute.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/attention/explain.hpp"

namespace attnfuzz::oracle {

/// A row, as a slip sees it.
struct Site {
  const Semantics& semantics;  ///< After the slips that change the whole call.
  const Options& meant;
  std::span<const RequestInputs> requests;
  RowId id;
  std::int64_t packed_row = 0;
  double value = 0;  ///< The slip's number.

  const RequestInputs& request() const { return requests[id.request]; }
  std::int64_t own() const { return position(semantics.options, request(), id.row); }
  std::int64_t steps() const { return std::llround(value); }
};

/// The first and last key that a row may see, whether or not there are such keys.
struct Edges {
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::optional<std::int64_t> in_chunk;  ///< It also sees only the chunk of this position.
};

/// What a slip decides. Two slips that decide the same do not pair.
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

/// What a slip's number is, and so how it is fitted.
enum class Number {
  none,
  edge,      ///< Keys by which edges of the mask rise.
  window,    ///< Keys by which its left edge falls.
  position,  ///< Keys by which a position moves.
  factor,
  offset,  ///< Added to the log-sum-exp.
};

/// One kind of mistake. It sets any of the three functions.
struct FaultModel {
  std::string name;
  Aspect aspect = Aspect::inputs;
  std::string text;  ///< With a number, `describe` gives it.
  std::function<void(Semantics&)> on_call;
  std::function<void(const Site&, Edges&)> on_edges;
  std::function<void(const Site&, RowRule&)> on_rule;
  int other_inputs = -1;

  Number number = Number::none;
  std::function<std::string(double)> describe;  ///< Takes the number as people know it.
  double origin = 0;                            ///< People know it as origin + unit · number.
  double unit = 1;
  double least = -kInfinity;
  bool is_length = false;  ///< Its edge is the same for all rows of a request.

  bool is_mask_shift() const { return aspect == Aspect::mask_position && number == Number::edge; }
  bool is_position_shift() const { return aspect == Aspect::mask_position && number == Number::position; }
  bool is_whole() const { return number != Number::factor && number != Number::offset; }
};

/// Those that could bear on the call, in the order in which they apply.
std::vector<FaultModel> slips_for(const Evidence& call);

// Parts of that list.
std::vector<FaultModel> slips_of_chunks_and_trees(const Evidence& call);
std::vector<FaultModel> slips_of_arithmetic(const Evidence& call);

struct Change {
  const FaultModel* slip = nullptr;
  double value = 0;
};

/// In the order of the slips.
using Hypothesis = std::vector<Change>;

/// By how much the whole mask is shifted. A window beside that sets its own edge, counted from the unshifted
/// position.
inline double mask_shift_of(const Hypothesis& reading) {
  for (const auto& [slip, value] : reading) {
    if (slip->is_mask_shift()) return value;
  }
  return 0;
}

/// One call under one reading. It follows later changes to the reading's numbers.
class CallUnderHypothesis {
 public:
  /// `first_rows` has the packed index of each request's first row.
  CallUnderHypothesis(const Evidence& call, std::span<const std::int64_t> first_rows,
                      const Hypothesis& reading);

  const Semantics& semantics() const { return semantics_; }
  int other_inputs() const { return other_inputs_; }
  const RequestInputs& request(std::int64_t index) const { return requests_[index]; }

  /// Neither end falls as an edge rises.
  KeyRange keys(const RowId& id) const;
  /// Equal for rows that get the same answer for the same reason.
  RowRule rule(const RowId& id) const;

 private:
  Site site(const RowId& id, const Change& change) const {
    return {semantics_, meant_, requests_, id, first_rows_[id.request] + id.row, change.value};
  }

  const Hypothesis& reading_;
  std::span<const std::int64_t> first_rows_;
  const Options& meant_;
  Semantics semantics_;
  std::span<const RequestInputs> requests_;
  int other_inputs_ = -1;
};

}  // namespace attnfuzz::oracle
