// The shared memory of the backward pass's main kernel on sm_90, for heads of up to 128.
//
// A block keeps 128 keys in shared memory, and each of its two warpgroups keeps dK and dV for 64 of them in
// registers. It steps through the rows that see them, 64 at a time. A warpgroup computes P and dX transposed,
// with a key in each row, which makes them the left operands of the products for dV and dK. Only dX passes
// through shared memory, for dQ, of which each warpgroup computes 64 columns and adds them atomically.
//
// The warpgroups take turns on the tensor cores, so that one computes P and dX while the other multiplies.
// The barriers of those turns also pass dX between them. The first therefore computes dQ one step late.
#pragma once

#include "../../backward/key_tiles.hpp"
#include "../products.hpp"
#include "../source.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::gradients {

constexpr int kColumns = 128;
constexpr int kKeys = 128;
constexpr int kRows = 64;
constexpr int kStages = 3;
constexpr int kThreads = 2 * kWarpgroupSize;

/// Named barriers. The two turns have barriers 1 and 2.
constexpr int kAmongLoaders = 3;

using Keys = Panels<kKeys, kColumns>;
using Rows = Panels<kRows, kColumns>;
using Gradients = Panels<kKeys, kRows>;

/// One member of RowTerms for all the rows of a step. Each lane finds four of its rows in one piece.
template <class T>
struct Term {
  struct alignas(16) Four {
    T of[4];
  };
  Four pieces[kRows / 16][4];

  SIMT_DEVICE T& at(int row) { return pieces[row / 16][row % 8 / 2].of[row / 8 % 2 * 2 + row % 2]; }

  /// Calls `function(index, key, term)` for a lane's accumulators. The key is counted from the lane's first.
  template <class Function>
  SIMT_DEVICE void for_each(int lane, Function function) const {
    SIMT_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      const Four four = pieces[m][lane % 4];
      SIMT_UNROLL
      for (int i = 0; i < 8; ++i) function(8 * m + i, i / 2 % 2 * 8, four.of[i / 4 * 2 + i % 2]);
    }
  }
};

struct Terms {
  Term<float> shift;
  Term<float> delta;
  Term<int> begin;
  Term<int> end;
};

struct Parameters : KeyCall {
  Source q_source;
  Source dout_source;

  SIMT_DEVICE bool has_maps() const { return q_source.has_map && dout_source.has_map; }
};

struct Shared {
  Keys k;  ///< At the end, dK and dV pass through this and `v`.
  Keys v;
  Rows q[kStages];
  Rows dout[kStages];
  Gradients dx[kStages];
  Terms terms[kStages];
  KeyTile tile;
  Barrier copied;  ///< It has a phase for each step that comes by bulk copies.
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::gradients
