#pragma once

#include <vector>

#include "recording/grid.hpp"

namespace attnfuzz::recording {

/// Visits elements by request, token, head and column, for as long as `visit` returns true.
template <class Visit>
void walk(const Grid& grid, const Places& places, Visit visit) {
  struct Run {
    Axes axes;
    Bytes bytes;
  };
  std::vector<Run> stored{{static_cast<const Axes&>(grid), grid.array.bytes()}};
  for (const Piece& piece : grid.further_columns) {
    stored.front().axes.column.size -= piece.axes.column.size;
    stored.push_back({piece.axes, piece.array.bytes()});
  }
  std::vector<Run> apart;
  if (grid.new_tokens) apart.push_back({grid.new_tokens->axes, grid.new_tokens->array.bytes()});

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
            if (!visit(first + column * axes.column.stride * width)) return;
          }
        }
      }
    }
  }
}

}  // namespace attnfuzz::recording
