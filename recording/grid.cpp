#include "recording/grid.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "problem/error.hpp"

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

/// Every `step`-th entry of an axis, `count` of them from `first`.
Array slice(Array array, int axis, std::int64_t first, std::int64_t count, std::int64_t step) {
  array.offset += first * array.strides[axis];
  array.shape[axis] = count;
  array.strides[axis] *= step;
  return array;
}

/// The only way to part the array that its shape allows.
std::string fused_form(const Array& both, const Array& q, bool paged) {
  std::vector<std::string> forms;
  if (both.rank() == 5 || (both.rank() == 4 && !paged)) {
    for (int axis = 0; axis < both.rank() - 2; ++axis) {
      if (both.shape[axis] == 2) forms.push_back(std::to_string(axis));
    }
  }
  if (forms.empty() && both.rank() >= 3 && q.rank() > 0)
    forms.emplace_back(both.shape.back() == 2 * q.shape.back() ? "columns" : "heads");
  if (forms.size() == 1) return forms.front();
  throw Error(fmt::format("cannot tell what parts K from V in {}; give --fused-kv {}", both.title(),
                          forms.empty() ? "AXIS" : fmt::format("{}", fmt::join(forms, " or --fused-kv "))));
}

}  // namespace

std::string layout_letters(std::string_view setting, const std::string& text, int rank) {
  std::string letters = text;
  std::erase_if(letters, [](char c) { return std::string_view("[], ").find(c) != std::string_view::npos; });
  if (letters == "nhd") return rank == 4 ? "pshd" : "thd";
  if (letters == "hnd") return rank == 4 ? "phsd" : "htd";
  // With n for the heads, JAX has h for the columns, and Ascend's libraries have d.
  if (letters.find('n') != std::string::npos) {
    std::ranges::replace(letters, 'h', 'd');
    std::ranges::replace(letters, 'n', 'h');
  }
  for (std::size_t i = 0; i < letters.size(); ++i) {
    const auto same_axis = [&](char other) { return axis_of(other) == axis_of(letters[i]); };
    if (axis_of(letters[i]) != nullptr && std::ranges::none_of(letters.substr(0, i), same_axis)) continue;
    throw Error(
        fmt::format("{} must spell the axes in order, each once: b for the batch or p for pages, s or t "
                    "for tokens, h for heads and d for columns; not \"{}\"",
                    flag_of(setting), excerpt(text)));
  }
  return letters;
}

std::string layout_text(std::string_view layout) {
  std::string letters(layout);
  for (char& letter : letters) letter = static_cast<char>(std::toupper(letter));
  return fmt::format("[{}]", fmt::join(letters, ", "));
}

Grid grid_of(const Array& array, const std::string& layout) {
  if (array.rank() != std::ssize(layout))
    throw Error(fmt::format("{} does not have the axes {}", array.title(), layout_text(layout)));
  Grid grid{{}, array, layout};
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

std::pair<Array, Array> part_fused(const Array& both, const Array& q, bool paged, std::string how,
                                   Notes& notes) {
  const bool stated = !how.empty();
  if (!stated) how = fused_form(both, q, paged);
  const bool own_axis = how.size() == 1 && std::isdigit(static_cast<unsigned char>(how[0])) != 0;
  if (!own_axis && how != "heads" && how != "columns")
    throw Error(
        fmt::format("--fused-kv must be the number of an axis, heads or columns, not \"{}\"", excerpt(how)));
  const int axis = own_axis ? how[0] - '0' : both.rank() - (how == "heads" ? 2 : 1);
  if (axis < 0 || axis >= both.rank() || both.shape[axis] % 2 != 0 || (own_axis && both.shape[axis] != 2))
    throw Error(fmt::format("{} cannot be parted into K and V by --fused-kv {}", both.title(), how));
  if (!stated) {
    notes.push_back(fmt::format("{} is taken to hold {} (--fused-kv)", both.name,
                                own_axis         ? "K and V along axis " + how
                                : how == "heads" ? "K and V in alternating heads"
                                                 : "V after K in its last axis"));
  }
  const std::int64_t half = both.shape[axis] / 2;
  const auto part = [&](int index, const char* name) {
    Array one = how == "heads" ? slice(both, axis, index, half, 2) : slice(both, axis, index * half, half, 1);
    one.name = name + both.name;
    if (own_axis) {
      one.shape.erase(one.shape.begin() + axis);
      one.strides.erase(one.strides.begin() + axis);
    }
    return one;
  };
  return {part(0, "K of "), part(1, "V of ")};
}

}  // namespace attnfuzz::recording
