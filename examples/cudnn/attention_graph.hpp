// cuDNN's attention over packed queries and paged keys. The frontend's headers are slow to compile, so they
// stay behind this one.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

namespace cudnn_subject {

/// Sizes or strides in cuDNN's order of axes: request or page, head, token, column.
using Axes = std::array<std::int64_t, 4>;

struct Shape {
  Axes sizes;
  Axes strides;

  auto operator<=>(const Shape&) const = default;
};

/// All that goes into a graph, and so its key in the cache.
struct Configuration {
  bool bf16 = false;
  Shape q, k, v, out, table;
  std::optional<Shape> lse;
  bool sinks = false;
  bool top_left = false;
  std::optional<int> left_bound;   ///< Keys seen up to and including the row's own.
  std::optional<int> right_bound;  ///< Keys seen after it.

  auto operator<=>(const Configuration&) const = default;
};

/// What may change between runs of one graph. The pointers are the device's.
struct Operands {
  void *q, *k, *v, *out, *lse, *table, *sinks;
  void *q_lens, *kv_lens;                    ///< int32 [B]
  void *q_starts, *out_starts, *lse_starts;  ///< int64 [B + 1], in elements
  float scale;
  void* workspace;
  void* stream;
};

/// cuDNN has no plan for a configuration.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Builds the graph unless it is in the cache, and returns the size of its workspace.
std::size_t prepare(const Configuration& configuration);

void execute(const Configuration& configuration, const Operands& operands);

}  // namespace cudnn_subject
