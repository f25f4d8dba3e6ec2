// An arrangement is one way to interpret the shapes of a recording's arrays as a call of attention.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "problem/attention/stage_mistakes.hpp"
#include "recording/attention/appended.hpp"
#include "recording/attention/lengths.hpp"
#include "recording/attention/lists.hpp"
#include "recording/attention/scaled.hpp"
#include "recording/attention/tree.hpp"

namespace attnfuzz::recording {

/// Every layout that fits an output's shape, with the usual one first.
struct OutputGrids {
  std::vector<Grid> out;
  std::vector<Grid> lse;  ///< Empty if the output has no log-sum-exp.
  std::vector<Grid> max_logits;
};

/// The factors by which a kernel multiplies an FP8 Q, K or V.
struct DescaleTable {
  std::vector<float> values;  ///< Empty if all descales are 1.
  std::size_t row_size = 0;   ///< The number of values for each request, or 0 if all requests share them.

  std::span<const float> of(std::size_t request) const {
    return row_size == 0 ? values : std::span(values).subspan(request * row_size, row_size);
  }
};

struct Arrangement {
  Grid q;
  Grid k;
  Grid v;
  Lengths lengths;
  bool paged = false;
  bool v_in_k = false;
  std::vector<OutputGrids> outputs;
  std::vector<float> slopes;  ///< One for each query head, or for each request and query head, or none.
  std::vector<float> sinks;
  /// In these, `outer` is the batch, `token` the rows and `column` the keys. Axes of size 1 are broadcast.
  std::vector<Grid> masks;
  bool first_is_mask = false;  ///< Whether the first of `masks` has the role of a mask rather than a bias.
  std::optional<Tree> tree;
  std::array<DescaleTable, 3> descales;  ///< Of Q, K and V.
  std::optional<RecordedLists> lists;
  /// As TensorsByRole::scaled. If it is not empty, `k` and `v` give only the sizes.
  std::vector<ScaledGrid> scaled;
  std::optional<Appended> appended;
  /// In the search for a cause, the call is read as a kernel with this mistake would read it.
  const NamedMistake* mistake = nullptr;
  Notes notes;
  /// If a rare layout was chosen only because the usual one does not fit, this says why it does not.
  std::string why_not_usual;

  /// Returns the array of Q, K or V for the index 0, 1 or 2.
  const Array& operand(std::size_t index) const { return (index == 0 ? q : index == 1 ? k : v).array; }
};

/// Returns every arrangement that the shapes allow, with the likeliest first. It reads only headers, lengths
/// and page tables. Throws an Error if there is none, or if two are equally likely.
std::vector<Arrangement> arrangements(const TensorsByRole& tensors, const Settings& settings);

/// Reads the descales of every tensor that may be FP8. Throws an Error for a shape or a value that the oracle
/// does not take.
void add_descales(const Settings& settings, Arrangement& call);

/// Throws an Error if an item that the call does not use looks as if it changes the answer.
void rule_out_unused(const Archive& unused, const Arrangement& call);

}  // namespace attnfuzz::recording
