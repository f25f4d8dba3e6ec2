#include "recording/grid.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

Extent Axes::* axis_of(char letter) {
  switch (letter) {
    case 'b':
    case 'p': return &Axes::outer;
    case 's':
    case 't': return &Axes::token;
    case 'h': return &Axes::head;
    case 'd': return &Axes::column;
    default: return nullptr;
  }
}

}  // namespace

std::int64_t longest_of(const Places& places) {
  std::int64_t most = 0;
  for (const Place& place : places) most = std::max(most, place.len);
  return most;
}

std::int64_t total_length(const Places& places) {
  std::int64_t sum = 0;
  for (const Place& place : places) sum = saturating_sum(sum, std::min(place.len, kSaturated));
  return sum;
}

std::string layout_letters(std::string_view setting, const std::string& text, int rank) {
  std::string letters = text;
  std::erase_if(letters, [](char c) { return std::string_view("[], ").find(c) != std::string_view::npos; });
  if (letters == "nhd") return rank == 4 ? "pshd" : "thd";
  if (letters == "hnd") return rank == 4 ? "phsd" : "htd";
  // JAX and Ascend write n for the heads. For the columns, JAX then writes h and Ascend writes d.
  if (letters.find('n') != std::string::npos) {
    std::ranges::replace(letters, 'h', 'd');
    std::ranges::replace(letters, 'n', 'h');
  }
  for (std::size_t i = 0; i < letters.size(); ++i) {
    const auto same_axis = [&](char other) { return axis_of(other) == axis_of(letters[i]); };
    if (axis_of(letters[i]) != nullptr && std::ranges::none_of(letters.substr(0, i), same_axis)) continue;
    reject(
        "{} must spell the axes in order, each once: b for the batch or p for pages, s or t for tokens, h "
        "for heads and d for columns; not \"{}\"",
        flag_of(setting), excerpt(text));
  }
  return letters;
}

std::string layout_text(std::string_view layout) {
  std::string letters(layout);
  for (char& letter : letters) letter = static_cast<char>(std::toupper(letter));
  return fmt::format("[{}]", fmt::join(letters, ", "));
}

std::string layout_choices(const char* setting, const Grid& one, const Grid& other) {
  return fmt::format("{0} {1} or {0} {2}", flag_of(setting), one.layout, other.layout);
}

void reject_ambiguous_layout(const char* setting, const Grid& one, const Grid& other) {
  reject("{} can be {} or {}; give {}", one.array.title(), layout_text(one.layout), layout_text(other.layout),
         layout_choices(setting, one, other));
}

Grid grid_of(const Array& array, const std::string& layout) {
  if (array.rank() != std::ssize(layout))
    reject("{} does not have the axes {}", array.title(), layout_text(layout));
  Grid grid{{{}, array}, layout};
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape[axis] != 1) grid.*axis_of(layout[axis]) = {array.shape[axis], array.strides[axis]};
  }
  return grid;
}

std::optional<Grid> fitted(const Array& array, const std::string& layout, const Axes& wanted) {
  std::string letters = layout;
  std::erase_if(letters, [&](char letter) { return (wanted.*axis_of(letter)).size == 1; });
  if (array.squeezed().rank() != std::ssize(letters)) return std::nullopt;
  Grid grid = grid_of(array.squeezed(), letters);
  for (const char letter : {'b', 's', 'h', 'd'}) {
    if ((grid.*axis_of(letter)).size != (wanted.*axis_of(letter)).size) return std::nullopt;
  }
  grid.layout = layout;
  return grid;
}

void add_columns(Grid& grid, const Array& array) {
  const Grid more = grid_of(array, grid.layout);
  if (more.outer.size != grid.outer.size || more.token.size != grid.token.size ||
      (more.head.size != grid.head.size && more.head.size != 1))
    reject("{} and {} may differ only in head size", grid.array.title(), array.title());
  grid.column.size += more.column.size;
  grid.further_columns.push_back(more);
}

}  // namespace attnfuzz::recording
