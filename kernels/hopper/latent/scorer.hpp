// The warpgroup that multiplies Q by K, and turns the scores into weights.
#pragma once

#include "../softmax.hpp"
#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent {

template <class Element, class Keys>
class Scorer {
 public:
  SIMT_DEVICE Scorer(const typename Keys::Parameters& parameters, Shared<Keys>& shared, int warp, int lane)
      : parameters_(parameters), shared_(shared), first_row_(16 * warp), lane_(lane) {}

  SIMT_DEVICE void run() {
    // Padding repeats the last row's mask, which keeps its warp on the softmax's quick path.
    const int row = first_row_ + lane_;
    if (lane_ < 16)
      shared_.rows[row] = shared_.piece.row(parameters_, lesser(row, shared_.piece.tile.rows - 1));
    simt::sync_warp();
    load_queries();
    Softmax softmax(parameters_, shared_.rows + first_row_, lane_);
    const int first_key = simt::shuffle(shared_.piece.first_key(), 0);
    const int steps = simt::shuffle(shared_.piece.steps(), 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      typename Softmax::Scores scores;
      multiply_keys(scores, step, is_gathered(step, steps));
      weigh(softmax, scores, step, first_key + step * kKeys);
    }
    shared_.scored[steps % kTailSlots].arrive_if(lane_ == 0);
    float factors[2];
    shared_.piece.finish(parameters_, softmax, live_rows(), factors);
    share(shared_.end.factors, factors);
    pass(kFactorsReady, 3 * kWarpgroupSize);
  }

 private:
  using Softmax = LaneSoftmax<Element, kKeys>;

  SIMT_DEVICE int live_rows() const { return shared_.piece.tile.rows - first_row_; }

  SIMT_DEVICE const Bits16* query(int line) const {
    const Input& q = parameters_.call.args.q;
    const Row& row = shared_.rows[first_row_ + line];
    return static_cast<const Bits16*>(q.data) + offset_of(q, row.token, row.head);
  }

  /// The head is larger than kHalfColumns, so only the part in shared memory may need padding.
  SIMT_DEVICE void load_queries() {
#pragma unroll 1
    for (int line = lane_ / 8; line < 16; line += 4) {
      const Bits16* source = query(line) + kHalfColumns;
      SIMT_UNROLL
      for (int panel = 0; panel < Queries::kColumns; panel += Queries::kWidth) {
        const int column = panel + lane_ % 8 * 8;
        simt::copy_async(shared_.q.at(first_row_ + line, column), source + column,
                         line < live_rows() && kHalfColumns + column < parameters_.call.args.qk_size);
      }
    }
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int line = lane_ / 4 + 8 * r;
      const auto* pairs = reinterpret_cast<const uint32_t*>(query(line)) + lane_ % 4;
      const bool is_live = line < live_rows();
      SIMT_UNROLL
      for (int n = 0; n < kHalfColumns / 8; ++n) q_[2 * n + r] = is_live ? pairs[int64_t{4} * n] : 0;
    }
    finish_copies();
    wait_at(kAmongScorers, kWarpgroupSize);
  }

  /// Whether some keys of a step may have come by cp.async, which needs a fence that bulk copies do not.
  SIMT_DEVICE bool is_gathered(int step, int steps) const {
    if constexpr (!Keys::kIsListed) return !parameters_.source.has_map || step == 0 || step == steps - 1;
    return true;
  }

  SIMT_DEVICE void multiply_keys(typename Softmax::Scores& scores, unsigned step, bool needs_fence) {
    const uint32_t q = shared_.q.descriptor();
    const uint32_t first = shared_.halves[2 * step % kHalfSlots].descriptor();
    const uint32_t second = shared_.halves[(2 * step + 1) % kHalfSlots].descriptor();
    shared_.tail_ring.wait_for_contents(step);
    shared_.half_ring.wait_for_contents(2 * step);
    if (needs_fence) publish_to_async_units();
    pin(scores);
    pin(q_);
    begin_products();
    multiply<Element, kKeys, Over::columns, Result::replaces>(scores, q_, first);
    SIMT_UNROLL
    for (int column = 16; column < kHalfColumns; column += 16)
      multiply<Element, kKeys, Over::columns>(scores, q_ + column / 4, first + Half::step(0, column));
    start_dots<Element, Queries, Tail, Result::adds>(scores, q + Queries::step(0, kHalfColumns),
                                                     shared_.tails[step % kTailSlots].descriptor());
    commit_products();
    shared_.half_ring.wait_for_contents(2 * step + 1);
    if (needs_fence) publish_to_async_units();
    begin_products();
    start_dots<Element, Queries, Half, Result::adds>(scores, q, second);
    commit_products();
    wait_products<0>();
    pin(scores);
    shared_.scored[step % kTailSlots].arrive_if(lane_ == 0);
  }

  SIMT_DEVICE void weigh(Softmax& softmax, typename Softmax::Scores& scores, unsigned step, int first_key) {
    const unsigned slot = step % kTailSlots;
    float rescale[2] = {1, 1};
    const std::uint64_t valid =
        Keys::kIsListed ? simt::load_vector<std::uint64_t>(shared_.valid[slot]) : ~0ULL;
    if (__builtin_expect(~valid != 0 || !softmax.weigh_quickly(scores, first_key), 0)) {
      softmax.score(scores, first_key);
      hide_gaps(scores, valid);
      softmax.weigh(scores, [&](const auto& factors) {
        for (int r = 0; r < 2; ++r) rescale[r] *= factors[r];
      });
      softmax.allow_quick_steps(first_key, shared_.piece.keys.end);
    }
    share(shared_.rescales[slot], rescale);
    // The other warps' products read the whole tail.
    wait_at(kAmongScorers, kWarpgroupSize);
    store_fragments(softmax.weights, shared_.tails[slot], first_row_, lane_);
    publish_to_async_units();
    simt::sync_warp();
    shared_.weighed[slot].arrive_if(lane_ == 0);
    if (Keys::needs_maximum(parameters_)) softmax.note_largest(scores);
  }

  SIMT_DEVICE void hide_gaps(typename Softmax::Scores& scores, std::uint64_t valid) const {
    if (~valid == 0) return;
    valid >>= lane_ % 4 * 2;
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r)
      each_in_row(scores, r, [&](float& x, int column) { x = (valid >> column & 1U) != 0 ? x : -kInfinity; });
  }

  /// Passes a number for each of the lane's rows to the warps that sum V.
  SIMT_DEVICE void share(float (&target)[kRows], const float (&numbers)[2]) const {
    if (lane_ % 4 != 0) return;
    for (int r = 0; r < 2; ++r) target[first_row_ + lane_ / 4 + 8 * r] = numbers[r];
  }

  const typename Keys::Parameters& parameters_;
  Shared<Keys>& shared_;
  int first_row_;
  int lane_;
  uint32_t q_[kHalfColumns / 4];
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent
