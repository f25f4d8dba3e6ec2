// Stores the accumulators of a warp's 16 rows, either as output or as the partial result of a split.
#pragma once

#include "job.hpp"
#include "products.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// The shared memory through which a warp's scattered pairs become contiguous 16-byte stores.
using Staged = Panels<16, 64>;

/// The part of a tile that one warp stores.
struct WarpPart {
  const Row* rows;  ///< The warp's 16 rows.
  int live_rows;    ///< How many of them are not padding. It may be out of range on either side.
  int first_column;
  int lane;
};

/// Stores under a predicate. With a branch, each store would have to wait for its own load.
SIMT_DEVICE void store_if(bool wanted, void* target, uint4 words) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}"
               :
               : "r"(wanted ? 1 : 0), "l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

/// Multiplies the lane's two rows by `factors`, and stores them 64 columns at a time.
template <class Element, int kCount>
SIMT_DEVICE void store_output(const Arguments& args, const WarpPart& part, const float (&out)[kCount],
                              const float (&factors)[2], Staged& staged) {
  const int own_column = part.lane % 8 * 8;
  Bits16* targets[4];
  SIMT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Row& row = part.rows[4 * i + part.lane / 8];
    targets[i] = static_cast<Bits16*>(args.out.data) + offset_of(args.out, row.token, row.head) +
                 (part.first_column + own_column);
  }
  SIMT_UNROLL
  for (int column = 0; column < 2 * kCount; column += Staged::kWidth) {
    uint32_t words[16];
    SIMT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const float* pair = &out[column / 2 + 2 * i];
      words[i] = simt::pack<Element>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
    store_fragments(words, staged, 0, part.lane);
    simt::sync_warp();
    SIMT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = 4 * i + part.lane / 8;
      store_if(line < part.live_rows && part.first_column + column + own_column < args.v_size,
               targets[i] + column, simt::load_vector<uint4>(staged.at(line, own_column)));
    }
    simt::sync_warp();
  }
}

template <int kCount>
SIMT_DEVICE void store_partial(const Job& job, const WarpPart& part, const float (&out)[kCount], int split) {
  const int v_size = job.call.args.v_size;
  SIMT_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int line = part.lane / 4 + 8 * r;
    if (line >= part.live_rows) continue;
    float* target = job.partials.values + job.partial_of(part.rows[line], split) * v_size +
                    (part.first_column + part.lane % 4 * 2);
    SIMT_UNROLL
    for (int n = 0; n < kCount / 4; ++n) {
      if (part.first_column + 8 * n < v_size)
        simt::store_vector(target + int64_t{8} * n, float2{out[4 * n + 2 * r], out[4 * n + 2 * r + 1]});
    }
  }
}

/// A split without keys stores only the masses that say so. The threads count from 0 in steps of `threads`.
SIMT_DEVICE void store_empty_split(const Job& job, const Tile& tile, int split, int thread, int threads) {
  SIMT_KEEP_LOOP
  for (int i = thread; i < tile.rows; i += threads)
    job.partials.masses[job.partial_of(row_of(job.call, tile, i), split)] = {-kInfinity, 0};
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
