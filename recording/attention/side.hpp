// Reads the lengths and offsets that a recording has for Q or for K.
#pragma once

#include <optional>

#include "recording/grid.hpp"

namespace attnfuzz::recording {

using Counts = std::vector<std::int64_t>;

/// Reads a list of lengths or offsets.
Counts counts_of(const Array& array);
Places between_offsets(const Array& array);
Places end_to_end(const Counts& lengths);
/// Throws an Error unless two arrays are for the same number of requests.
void check_batch(std::int64_t has, const std::string& name, std::int64_t wanted, const std::string& other);

/// What the file says about the lengths of Q, or about those of K.
struct Side {
  const Grid& grid;
  const Array* offsets;
  const Array* lengths;

  std::string origin() const {
    return lengths != nullptr ? lengths->name : offsets != nullptr ? offsets->name : grid.array.title();
  }

  /// Returns the places that the lengths and offsets give, treating the tensor as packed.
  std::optional<Places> stated() const;

  /// Returns nothing for a packed tensor that has neither lengths nor offsets.
  std::optional<Places> places() const;
};

}  // namespace attnfuzz::recording
