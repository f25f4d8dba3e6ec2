// The tree mask of speculative decoding. It has a [rows, keys] block for each request, which all heads share.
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
  bool in_bits = false;  ///< Whether eight entries are packed in each byte, lowest bit first.
};

/// Throws an Error unless the array has exactly one interpretation. `offsets` is mask_indptr, or null.
Tree find_tree(const Array& mask, const Array* offsets, const Lengths& lengths, const Settings& settings);

/// Returns the oracle's bias for each request, and adds the memory behind it to `kept`. It also updates
/// `causal`, because in most libraries a tree mask replaces the causal mask.
std::vector<TensorView> tree_views(const Tree& tree, const Lengths& lengths, const Settings& settings,
                                   bool& causal, std::vector<Bytes>& kept, Notes& notes);

}  // namespace attnfuzz::recording
