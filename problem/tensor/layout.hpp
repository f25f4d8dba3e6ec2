// How a tensor lies in its buffer. A layout holds no sizes, so it stays valid while a case shrinks.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz {

/// `kv` has two entries, K and V, in a buffer that holds both. In a paged tensor `token` is the slot in a
/// page. A mask has a `token` for each row and a `column` for each key.
enum class Axis { kv, batch, page, token, head, column };
constexpr auto names(Axis) { return std::array{"kv", "batch", "page", "token", "head", "column"}; }

struct PerAxis {
  std::array<std::int64_t, names(Axis{}).size()> values{};

  std::int64_t& operator[](Axis axis) { return values[static_cast<std::size_t>(axis)]; }
  std::int64_t operator[](Axis axis) const { return values[static_cast<std::size_t>(axis)]; }
  bool operator==(const PerAxis&) const = default;
};

struct Layout {
  std::vector<Axis> order;  ///< Outermost first; empty is the tensor's usual order.
  PerAxis pad;              ///< Elements added to each axis's stride.
  std::int64_t offset = 0;  ///< Elements before the first.

  bool operator==(const Layout&) const = default;
};

/// A layout applied to sizes. All figures count elements.
struct Geometry {
  std::vector<Axis> axes;  ///< In the order in which a subject indexes them.
  PerAxis sizes;
  PerAxis strides;
  std::int64_t offset = 0;
  /// From the start of the buffer to just past the last element. Stops growing at kSaturated.
  std::int64_t span = 0;
  /// Unless 0, the columns lie in groups of so many, which start `group_stride` apart.
  std::int64_t group = 0;
  std::int64_t group_stride = 0;

  /// From a row's first element.
  std::int64_t column_offset(std::int64_t column) const {
    if (group == 0) return column * strides[Axis::column];
    return column / group * group_stride + column % group * strides[Axis::column];
  }
};

/// `layout.order` must be empty or a permutation of `axes`.
Geometry lay_out(const Layout& layout, const std::vector<Axis>& axes, const PerAxis& sizes);

}  // namespace attnfuzz
