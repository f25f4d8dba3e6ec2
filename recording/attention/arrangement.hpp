// The ways in which a recording's shapes can be read as one call.
#pragma once

#include <optional>
#include <vector>

#include "recording/attention/descales.hpp"
#include "recording/attention/lengths.hpp"
#include "recording/attention/tree.hpp"
#include "recording/grid.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {

/// Each way in which an output's shape fits, the usual one first.
struct OutputGrids {
  std::vector<Grid> out;
  std::vector<Grid> lse;  ///< Empty without one.
};

struct Arrangement {
  Grid q;
  Grid k;
  Grid v;
  Lengths lengths;
  bool paged = false;
  bool v_in_k = false;
  std::vector<OutputGrids> outputs;
  std::vector<float> slopes;  ///< For each query head, or for each request and query head; or none.
  std::vector<float> sinks;
  /// With the batch as `outer`, rows as `token` and keys as `column`. Axes of size 1 hold for all.
  std::vector<Grid> masks;
  bool first_is_mask = false;  ///< The first of `masks` has the role of a mask, and not that of a bias.
  std::optional<Tree> tree;
  std::array<DescaleTable, 3> descales;  ///< Of Q, K and V.
  Notes notes;
  /// For a rare layout that is left only because the usual one is impossible: why that is.
  std::string why_not_usual;
};

/// All that the shapes allow, the likeliest first. It reads only headers, lengths and page tables. Throws an
/// Error if there is none, or no likeliest.
std::vector<Arrangement> arrangements(const TensorsByRole& cast, const Settings& settings);

}  // namespace attnfuzz::recording
