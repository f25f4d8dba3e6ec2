// The main loop of a warpgroup.
#pragma once

#include "loads.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::gradients {

/// Adds four floats atomically, under a predicate in place of a branch.
SIMT_DEVICE void add_if(bool wanted, float* target, float4 terms) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p red.global.add.v4.f32 [%1], {%2, %3, %4, %5};\n}"
               :
               : "r"(wanted ? 1 : 0), "l"(target), "f"(terms.x), "f"(terms.y), "f"(terms.z), "f"(terms.w));
}

template <class Element>
class KeyWarpgroup {
 public:
  SIMT_DEVICE KeyWarpgroup(const Parameters& call, Shared& shared)
      : call_(call), shared_(shared), warp_(warp_index()), lane_(simt::thread_index() % kWarpSize) {}

  /// Takes the steps from row `last` down to row 0. The first two must have arrived.
  SIMT_DEVICE void run(int last) {
    float x[32];
    float dx[32];
    float dq[32];
    start_dots_of(0, x, dx);
    if (!is_first()) hand_over_tensor_cores();
    if (!is_first() && last >= 2 * kRows)
      call_.has_maps() ? start_copying_step(call_, shared_, last - 2 * kRows, 2)
                       : start_gathering_step(call_, shared_, last - 2 * kRows, 2);
    wait_products<0>();
    int previous = kStages - 1;
    int stage = 0;
#pragma unroll 1
    for (int first = last; first >= 0; first -= kRows) {
      lane_ = unhoistable(lane_);
      warp_ = simt::shuffle(unhoistable(warp_), 0);
      const int next = 3 - previous - stage;
      uint32_t weights[16];
      uint32_t gradients[16];
      differentiate(stage, x, dx, weights, gradients);

      wait_for_tensor_cores();
      start_sums(dv_, weights, shared_.dout[stage]);
      start_sums(dk_, gradients, shared_.q[stage]);
      // After the last step these read stale rows, and are never used.
      start_dots_of(next, x, dx);
      wait_products<1>();
      pin(weights);
      pin(gradients);
      if (!is_first() && first >= 2 * kRows) finish_loading((last - first) / kRows);
      hand_over_tensor_cores();
      start_dq(dq, shared_.dx[is_first() ? previous : stage]);

      const int later = first - kStages * kRows;
      const bool loads = !is_first() && later >= 0;
      if (loads) wait_at(kAmongLoaders, kWarpgroupSize);
      if (loads && call_.has_maps()) start_copying_step(call_, shared_, later, stage);
      add_to_dq(dq, is_first() ? first + kRows : first);
      // Gathering needs the registers of dQ.
      if (loads && !call_.has_maps()) start_gathering_step(call_, shared_, later, stage);
      previous = stage;
      stage = next;
    }
    pin(flat(dk_));
    pin(flat(dv_));
    if (!is_first()) return;
    wait_for_tensor_cores();
    start_dq(dq, shared_.dx[previous]);
    add_to_dq(dq, 0);
  }

  SIMT_DEVICE void store() const {
    const Arguments& args = call_.args;
    const KeyTile& tile = shared_.tile;
    const auto store_one = [&](const Sums& sums, float factor, Keys& buffer, const Output& tensor, int size) {
      store_sums<Element>(sums, factor, lane_, buffer, {16 * warp_, 0}, tensor, size,
                          tile.keys.end - tile.keys.begin,
                          [&](int line) { return key_offset(tile.rows, tensor, tile.keys.begin + line); });
    };
    store_one(dk_, args.softmax_scale, shared_.k, call_.dk, args.qk_size);
    store_one(dv_, 1, shared_.v, call_.dv, args.v_size);
  }

 private:
  using Sums = float[1][kColumns / 8][4];
  using FlatSums = float[kColumns / 2];
  static SIMT_DEVICE FlatSums& flat(Sums& sums) { return reinterpret_cast<FlatSums&>(sums); }

  SIMT_DEVICE bool is_first() const { return warp_ < 4; }
  SIMT_DEVICE void wait_for_tensor_cores() const { wait_at(is_first() ? 1 : 2, kThreads); }
  SIMT_DEVICE void hand_over_tensor_cores() const { pass(is_first() ? 2 : 1, kThreads); }

  /// Waits for the n-th step that the second warpgroup has loaded alone.
  SIMT_DEVICE void finish_loading(int n) const {
    if (!call_.has_maps()) return finish_copies();
    simt::commit_copies();
    simt::wait_copies();
    shared_.copied.wait(n);
  }

  /// Starts k . q in `x`, and v . dO in `dx`.
  SIMT_DEVICE void start_dots_of(int stage, float (&x)[32], float (&dx)[32]) const {
    const uint32_t own_keys = warp_ / 4 * Keys::step(64, 0);
    begin_products();
    start_dots<Element, Keys, Rows>(x, shared_.k.descriptor() + own_keys, shared_.q[stage].descriptor());
    start_dots<Element, Keys, Rows>(dx, shared_.v.descriptor() + own_keys, shared_.dout[stage].descriptor());
    commit_products();
  }

  /// Turns those into P and dX, rounded, and shares dX with the other warpgroup.
  SIMT_DEVICE void differentiate(int stage, float (&x)[32], float (&dx)[32], uint32_t (&weights)[16],
                                 uint32_t (&gradients)[16]) const {
    Terms& terms = shared_.terms[stage];
    pin(x);
    pin(dx);
    weigh(x, terms);
    terms.delta.for_each(lane_, [&](int i, int, float delta) { dx[i] = (dx[i] - delta) * x[i]; });
    round_pairs(dx, gradients);
    store_fragments(gradients, shared_.dx[stage], 16 * warp_, lane_);
    round_pairs(x, weights);
    publish_to_async_units();
  }

  /// Turns dot products into P, as `weight_of` does. A padding row sees no key.
  SIMT_DEVICE void weigh(float (&x)[32], Terms& terms) const {
    const float gain = call_.scoring.scale_gain;
    terms.shift.for_each(lane_, [&](int i, int, float shift) { x[i] = fmaf(x[i], gain, -shift); });
    const int first_key = shared_.tile.keys.begin + 16 * warp_;
    if (terms.begin.at(kRows - 1) > first_key ||
        lesser(terms.end.at(0), terms.end.at(kRows - 1)) < first_key + 16) {
      const int own = first_key + lane_ / 4;
      terms.begin.for_each(lane_,
                           [&](int i, int key, int begin) { x[i] = own + key >= begin ? x[i] : -kInfinity; });
      terms.end.for_each(lane_, [&](int i, int key, int end) { x[i] = own + key < end ? x[i] : -kInfinity; });
    }
    SIMT_UNROLL
    for (float& one : x) {
      asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(one));
      one = simt::fast_exp2(one);
    }
  }

  static SIMT_DEVICE void round_pairs(const float (&factors)[32], uint32_t (&words)[16]) {
    SIMT_UNROLL
    for (int i = 0; i < 32; i += 2) words[i / 2] = simt::pack<Element>(factors[i], factors[i + 1]);
  }

  /// Starts to add the product of `words` and `rows` to `sums`.
  static SIMT_DEVICE void start_sums(Sums& sums, uint32_t (&words)[16], const Rows& rows) {
    pin(words);
    pin(flat(sums));
    begin_products();
    start_weighted_sums<Element, Rows>(flat(sums), words, rows.descriptor());
    commit_products();
  }

  SIMT_DEVICE void start_dq(float (&dq)[32], const Gradients& dx) const {
    const uint32_t left = dx.descriptor();
    const uint32_t right = shared_.k.descriptor() + warp_ / 4 * Keys::step(0, 64);
    begin_products();
    multiply<Element, 64, Over::lines, Over::lines, Result::replaces>(dq, left, right);
    SIMT_UNROLL
    for (int key = 16; key < kKeys; key += 16)
      multiply<Element, 64, Over::lines, Over::lines>(dq, left + Gradients::step(key, 0),
                                                      right + Keys::step(key, 0));
    commit_products();
  }

  /// Waits for dQ, and adds it to the sums of the rows from `first` on, in the order of columns that
  /// `finish_dq` expects.
  SIMT_DEVICE void add_to_dq(float (&dq)[32], int first) const {
    const Tile& tile = shared_.tile.rows;
    const int columns = sum_columns(call_.args.qk_size);
    const int first_column = warp_ / 4 * 64;
    const int row = first + warp_ % 4 * 16 + lane_ / 4;
    float* sums = call_.dq_sums + workspace_row(call_, tile, row) * columns + (first_column + lane_ % 4 * 4);
    wait_products<0>();
    pin(dq);
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      SIMT_UNROLL
      for (int m = 0; m < 4; ++m) {
        const float* low = &dq[8 * m + 2 * r];
        add_if(row + 8 * r < tile.rows && first_column + 16 * m < columns, sums + (8 * r * columns + 16 * m),
               {low[0], low[1], low[4], low[5]});
      }
    }
  }

  const Parameters& call_;
  Shared& shared_;
  int warp_;
  int lane_;
  Sums dk_ = {};
  Sums dv_ = {};
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::gradients
