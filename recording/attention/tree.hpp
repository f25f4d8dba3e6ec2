// The mask of speculative decoding: rows by keys for each request, the same in every head.
#pragma once

#include <vector>

#include "problem/tensor/view.hpp"
#include "recording/attention/lengths.hpp"

namespace attnfuzz::recording {

struct Tree {
  /// Where a request's entries lie in the array.
  struct Block {
    std::int64_t first = 0;
    std::int64_t row_stride = 0;
  };

  Array array;
  std::vector<Block> blocks;
  std::int64_t key_stride = 1;
  TreeKeys keys = TreeKeys::all;
  bool in_bits = false;  ///< Eight entries to a byte, the first in its lowest bit.
};

/// Throws an Error unless the array can be read in just one way. `offsets` is mask_indptr, or null.
Tree find_tree(const Array& mask, const Array* offsets, const Lengths& lengths, const Settings& settings);

/// The oracle's bias for each request; `kept` gets what they point into. Settles `causal`, whose test the
/// mask replaces.
std::vector<TensorView> tree_views(const Tree& tree, const Lengths& lengths, const Settings& settings,
                                   bool& causal, std::vector<Bytes>& kept, Notes& notes);

}  // namespace attnfuzz::recording
