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

/// What fills the memory that holds no element: spare slots, spare pages and the gaps between strides.
enum class Filler { loud, nan, infinity, huge };
constexpr auto names(Filler) { return std::array{"loud", "nan", "infinity", "huge"}; }

/// The end of each buffer that touches unmapped memory.
enum class Guard { after, before };
constexpr auto names(Guard) { return std::array{"after", "before"}; }

/// Consecutive `graph` calls are replays of one captured graph, over the same buffers.
enum class Launch { default_stream, stream, graph };
constexpr auto names(Launch) { return std::array{"default_stream", "stream", "graph"}; }

/// A buffer larger than kDenseBytes is sparse: only the chunks that hold elements in use take memory.
inline constexpr std::int64_t kDenseBytes = std::int64_t{1} << 26;
inline constexpr std::int64_t kChunkBytes = 4096;

struct PerAxis {
  std::array<std::int64_t, names(Axis{}).size()> values{};

  std::int64_t& operator[](Axis axis) { return values[static_cast<std::size_t>(axis)]; }
  std::int64_t operator[](Axis axis) const { return values[static_cast<std::size_t>(axis)]; }
  bool operator==(const PerAxis&) const = default;
};

struct Layout {
  std::vector<Axis> order;  ///< The axes, outermost first. If it is empty, the default order applies.
  PerAxis pad;              ///< Elements added to each axis's stride.
  std::int64_t offset = 0;  ///< The number of unused elements before the first one.

  bool operator==(const Layout&) const = default;
};

class Members;
void members(Members& m, Layout& layout);

/// Throws an Error that names the field under `path` unless the layout suits a tensor with these axes. No pad
/// or offset may be larger than `most`.
void validate(const Layout& layout, const std::vector<Axis>& axes, std::int64_t most,
              const std::string& path);

/// A layout applied to sizes. All figures count elements.
struct Geometry {
  std::vector<Axis> axes;  ///< These are in the order in which a subject indexes them.
  PerAxis sizes;
  PerAxis strides;
  std::int64_t offset = 0;
  /// The distance from the start of the buffer to just past the last element. It saturates at kSaturated.
  std::int64_t span = 0;
  /// If this is not 0, the columns lie in groups of this size, which start `group_stride` apart.
  std::int64_t group = 0;
  std::int64_t group_stride = 0;

  /// The offset of a column from its row's first element.
  std::int64_t column_offset(std::int64_t column) const {
    if (group == 0) return column * strides[Axis::column];
    return column / group * group_stride + column % group * strides[Axis::column];
  }
};

/// `layout.order` must be empty or a permutation of `axes`.
Geometry lay_out(const Layout& layout, const std::vector<Axis>& axes, const PerAxis& sizes);

}  // namespace attnfuzz
