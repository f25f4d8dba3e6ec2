// An array whose axes have a meaning.
//
// A layout spells the axes in order: b for the batch or p for pages, s or t for tokens, h for heads and d for
// columns. An axis that it leaves out has size 1.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "recording/io/array.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

struct Extent {
  std::int64_t size = 1;
  std::int64_t stride = 0;  ///< 0 if the size is 1, so that equal readings compare equal.

  bool operator==(const Extent&) const = default;
};

struct Axes {
  Extent outer;  ///< The batch, or the pages.
  Extent token;
  Extent head;
  Extent column;

  bool operator==(const Axes&) const = default;
};

/// A part of a grid that lies in another array, of the same storage.
struct Piece {
  Axes axes;
  Array array;
};

struct Grid : Axes {
  Array array;
  std::string layout;
  std::vector<Piece> further_columns;  ///< After the array's own. `column.size` counts them too.
  std::optional<Piece> new_tokens;     ///< Packed; see Place.
  /// For a mask over packed tensors: it counts rows and keys within each request, and not end to end.
  bool by_request = false;

  bool is_dense() const { return layout.find('b') != std::string::npos; }
};

/// Where one request's tokens lie: from `start` in the entry `outer` of the batch, or else in pages.
struct Place {
  std::int64_t len = 0;
  std::int64_t outer = 0;
  std::int64_t start = 0;
  std::vector<std::int32_t> pages;
  /// So many of its last tokens lie in the grid's `new_tokens` instead, from `new_start`.
  std::int64_t new_len = 0;
  std::int64_t new_start = 0;

  /// In elements from the grid's first.
  std::int64_t offset(const Axes& axes, std::int64_t token) const {
    if (pages.empty()) return outer * axes.outer.stride + (start + token) * axes.token.stride;
    return pages[token / axes.token.size] * axes.outer.stride + token % axes.token.size * axes.token.stride;
  }
};
using Places = std::vector<Place>;

/// The largest of their lengths, or 0.
std::int64_t longest_of(const Places& places);

/// The letters for what a flag or file says, which may be another library's name such as NHD or BNSD.
std::string layout_letters(std::string_view setting, const std::string& text, int rank);

/// Such as "[B, S, H, D]".
std::string layout_text(std::string_view layout);

/// Throws an Error unless the array has an axis for each letter.
Grid grid_of(const Array& array, const std::string& layout);

/// Unset unless the array has the sizes of `wanted` in this order, axes of size 1 apart.
std::optional<Grid> fitted(const Array& array, const std::string& layout, const Axes& wanted);

/// Puts the array's columns after the grid's. Throws an Error unless it has the same tokens, and the same
/// heads or one for all.
void add_columns(Grid& grid, const Array& array);

}  // namespace attnfuzz::recording
