// The gradient of one score, for all backward kernels. With P = exp(score - LSE) and x = scale * q . k,
//
//   dP = dO . v         dX = P * (dP - delta) * dscore/dx     where delta = dO . O - dLSE
//   dV = sum of P * dO  dK = scale * sum of dX * q            dQ = scale * sum of dX * k
#pragma once

#include <bit>

#include "../src/softmax.hpp"
#include "../src/tiles.hpp"
#include "attnfuzz/kernels/backward.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// What the gradients need to know of one row. A first kernel stores these in the workspace. All zeros stand
/// for a row that sees no key, so they can pad a tile.
struct alignas(16) RowTerms {
  float shift;  ///< The log-sum-exp, in the units of a score.
  float delta;
  float temperature;
  RowScoring scoring;
};

/// Divides numbers below 2^30 by multiplying. A division in the main loop would stall the tensor cores.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor)
      : shift_(30 + std::bit_width(divisor - 1)),
        factor_(divide_up(std::uint64_t{1} << shift_, std::uint64_t{divisor})) {}

  SIMT_DEVICE uint32_t quotient(uint32_t number) const { return std::uint64_t{number} * factor_ >> shift_; }

 private:
  uint32_t shift_;
  uint32_t factor_;
};

/// The parameters of a backward kernel. The members of Call divide the rows into tiles.
struct BackwardCall : Call {
  Input dout;
  Lse<const float> dlse;
  Output dq;
  Output dk;
  Output dv;
  float* dsinks;
  float tanh_gain;
  RowTerms* terms;  ///< In the order of `workspace_row`.
  /// Unscaled sums for dQ, with `sum_columns` for each row. It is null unless blocks add to them atomically.
  float* dq_sums;
  Divisor by_group = Divisor(group);
};

constexpr int kSumGranule = 16;
SIMT_HOST_DEVICE constexpr int sum_columns(int qk_size) {
  return divide_up(qk_size, kSumGranule) * kSumGranule;
}

inline BackwardCall backward_call_of(const BackwardArguments& args, int tile_rows, bool atomic = false) {
  const Call call = call_of(args.forward, tile_rows);
  auto* terms = static_cast<RowTerms*>(args.forward.workspace);
  RowTerms* terms_end = terms + int64_t{args.forward.total_q} * args.forward.q_heads;
  return {call,        args.dout,
          args.dlse,   args.dq,
          args.dk,     args.dv,
          args.dsinks, static_cast<float>(call.scoring.tanh_gain),
          terms,       atomic ? reinterpret_cast<float*>(terms_end) : nullptr};
}

/// The workspace orders rows by KV head, token and query head, so that the rows of a tile are consecutive.
SIMT_DEVICE int64_t workspace_row(const Call& call, int kv_head, int token) {
  return (int64_t{kv_head} * call.args.total_q + token) * call.group;
}

SIMT_DEVICE int64_t workspace_row(const Call& call, const Tile& tile, int row) {
  return workspace_row(call, tile.kv_head, tile.first_token) + tile.first_row + row;
}

/// The offset of a tile's row in Q, or in another tensor with a row for each token and query head.
template <class Void>
SIMT_DEVICE int64_t row_offset(const BackwardCall& call, const Tile& tile, const Tensor<Void>& tensor,
                               int row) {
  const uint32_t index = tile.first_row + row;
  const uint32_t token = call.by_group.quotient(index);
  return offset_of(tensor, tile.first_token + token,
                   tile.kv_head * call.group + (index - token * call.group));
}

template <class Void>
SIMT_DEVICE int64_t key_offset(const Tile& tile, const Tensor<Void>& tensor, int key) {
  return offset_of(tensor, int64_t{tile.first_key} + key, tile.kv_head);
}

/// No weight exceeds 1, but rounding can lift a huge score far above its row's LSE. NaN passes through.
SIMT_DEVICE float weight_of(float score_less_shift) {
  return simt::fast_exp2(score_less_shift > 0 ? 0 : score_less_shift);
}

/// Takes one row's q . k in `x` and dO . v in `dx`, for the keys `key_of(i)`, and turns them into P and dX.
/// Both are 0 for a hidden key, whatever the LSE is, provided that the dot products are finite.
template <int kCount, class KeyOf>
SIMT_DEVICE void differentiate(const BackwardCall& call, const RowTerms& row, float (&x)[kCount],
                               float (&dx)[kCount], KeyOf key_of) {
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) dx[i] = (dx[i] - row.delta) * row.temperature;
  if (call.scoring.capped) {
    SIMT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x[i] = tanhf(x[i] * call.tanh_gain);
      dx[i] *= fmaf(-x[i], x[i], 1);
    }
  }
  Scoring after_tanh = call.scoring;
  after_tanh.capped = false;
  score_keys(after_tanh, 0, row.scoring, x, key_of);
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    x[i] = weight_of(x[i] - row.shift);
    dx[i] *= x[i];
  }
}

/// Launches the kernels that come first in every backward pass. They store each row's terms and the gradients
/// of the sinks, and clear `dq_sums` if `atomic`. With `vectors`, they read O and dO 16 bytes at a time.
Status prepare_rows(const BackwardArguments& args, bool vectors, bool atomic);

/// Launches the kernel that turns `dq_sums` into dQ.
Status finish_dq(const BackwardArguments& args);

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
