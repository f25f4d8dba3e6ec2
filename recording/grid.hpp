// A grid is an array whose axes are known: batch or pages, tokens, heads and columns.
//
// A layout spells the axes in order: b for the batch or p for pages, s or t for tokens, h for heads and d for
// columns. An axis that the layout leaves out has size 1.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recording/flags.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::recording {

using Layouts = std::vector<std::string>;

// These layouts are tried, in this order, if neither the file nor a flag states one.
inline const Layouts kDenseLayouts{"bshd", "bhsd", "sbhd"};
inline const Layouts kPackedLayouts{"thd", "htd"};
inline const Layouts kPagedLayouts{"pshd", "phsd", "hpsd"};
inline const Layouts kDenseLseLayouts{"bhs", "bsh"};
inline const Layouts kPackedLseLayouts{"ht", "th"};

struct Extent {
  std::int64_t size = 1;
  std::int64_t stride = 0;  ///< It is 0 if the size is 1, so that equivalent layouts compare equal.

  bool operator==(const Extent&) const = default;
};

struct Axes {
  Extent outer;  ///< The batch, or the pages.
  Extent token;
  Extent head;
  Extent column;

  bool operator==(const Axes&) const = default;
};

/// An array with the sizes and strides of its axes. A grid can extend over several, of one element type.
struct Piece : Axes {
  Array array;
};

struct Grid : Piece {
  std::string layout;
  std::vector<Piece> further_columns;  ///< They follow the array's columns. `column.size` includes them.
  std::optional<Piece> new_tokens;     ///< Packed tokens that follow the cached ones. See Place.
  /// For a mask over packed tensors: whether its rows and keys are indexed within each request.
  bool by_request = false;

  bool is_dense() const { return layout.find('b') != std::string::npos; }
};

/// Where one request's tokens lie: from token `start` of its `pages`, or else of batch entry `outer`.
struct Place {
  std::int64_t len = 0;
  std::int64_t outer = 0;
  std::int64_t start = 0;
  std::vector<std::int32_t> pages;
  /// The last `new_len` tokens lie in the grid's `new_tokens` instead, starting at `new_start`.
  std::int64_t new_len = 0;
  std::int64_t new_start = 0;
  std::int64_t left_pad = 0;  ///< The part of `start` that cache_leftpad gives.
  /// If the tokens are gathered, this has each one's slot, counted through all pages or batch entries.
  std::vector<std::int64_t> slots;

  /// Returns a token's page or batch entry, and its slot there.
  std::pair<std::int64_t, std::int64_t> locate(const Axes& axes, std::int64_t token) const {
    const std::int64_t size = axes.token.size;
    if (!slots.empty()) return {slots[token] / size, slots[token] % size};
    token += start;
    if (pages.empty()) return {outer, token};
    return {pages[token / size], token % size};
  }
  /// Returns the offset of a token from the grid's first element, in elements.
  std::int64_t offset(const Axes& axes, std::int64_t token) const {
    const auto [page, slot] = locate(axes, token);
    return page * axes.outer.stride + slot * axes.token.stride;
  }
};
using Places = std::vector<Place>;

/// Returns the largest length, or 0 if there are no places.
std::int64_t longest_of(const Places& places);
std::int64_t total_length(const Places& places);

/// Converts a layout setting to letters. It also accepts other libraries' names, such as NHD and BNSD.
std::string layout_letters(std::string_view setting, const std::string& text, int rank);

/// Formats a layout as "[B, S, H, D]".
std::string layout_text(std::string_view layout);

/// Offers the user the layouts of two grids, as in "--layout bshd or --layout bhsd".
std::string layout_choices(const char* setting, const Grid& one, const Grid& other);
[[noreturn]] void reject_ambiguous_layout(const char* setting, const Grid& one, const Grid& other);

/// Throws an Error unless the array has an axis for each letter.
Grid grid_of(const Array& array, const std::string& layout);

/// Returns nothing unless the array has the sizes of `wanted` in this layout, ignoring axes of size 1.
std::optional<Grid> fitted(const Array& array, const std::string& layout, const Axes& wanted);

/// Appends the array's columns to the grid's. Throws an Error unless the array has the same tokens, and
/// either the same heads or a single head that all share.
void add_columns(Grid& grid, const Array& array);

/// Visits the elements by request, token, head and column. Returns false as soon as `visit` does.
template <class Visit>
bool walk(const Grid& grid, const Places& places, Visit visit) {
  using Run = std::pair<Axes, Bytes>;
  std::vector<Run> stored{Run(grid, grid.array.bytes())};
  for (const Piece& piece : grid.further_columns) {
    stored.front().first.column.size -= piece.column.size;
    stored.emplace_back(piece, piece.array.bytes());
  }
  std::vector<Run> apart;
  if (grid.new_tokens) apart.emplace_back(*grid.new_tokens, grid.new_tokens->array.bytes());

  const int width = grid.array.storage.bytes;
  for (const Place& place : places) {
    for (std::int64_t token = 0; token < place.len; ++token) {
      const std::int64_t past = token - (place.len - place.new_len);
      for (std::int64_t head = 0; head < grid.head.size; ++head) {
        for (const auto& [axes, bytes] : past < 0 ? stored : apart) {
          const std::int64_t offset =
              past < 0 ? place.offset(axes, token) : (place.new_start + past) * axes.token.stride;
          const std::byte* first = bytes.data() + (offset + head * axes.head.stride) * width;
          for (std::int64_t column = 0; column < axes.column.size; ++column) {
            if (!visit(first + column * axes.column.stride * width)) return false;
          }
        }
      }
    }
  }
  return true;
}

}  // namespace attnfuzz::recording
