// The score and mask options, for all kernels. Scores are kept in units of log2(e), ready for exp2.
#pragma once

#include <numbers>

#include "common.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

constexpr double kLog2E = std::numbers::log2e;
constexpr float kLn2 = std::numbers::ln2_v<float>;

/// The keys from `begin` up to `end`.
struct Span {
  int begin;
  int end;

  SIMT_DEVICE bool holds(int key) const { return key >= begin && key < end; }
  SIMT_DEVICE Span within(Span limits) const {
    return {clamped(begin, limits.begin, limits.end), clamped(end, limits.begin, limits.end)};
  }
};

/// What the options of a call come to, worked out once on the host.
struct Scoring {
  bool capped;
  bool biased;
  bool scale_only;  ///< Every score is its dot product times `scale_gain`.
  float scale_gain;
  float tanh_gain;  ///< From a dot product to the argument of the cap's tanh.
  double gain;      ///< From a dot product, or from its tanh if capped, to a score.
};

inline Scoring scoring_of(const Arguments& args) {
  Scoring scoring{};
  scoring.capped = args.softcap > 0;
  scoring.biased = args.alibi_slopes.data != nullptr;
  scoring.scale_only = !scoring.capped && !scoring.biased && args.temperature_len <= 0;
  scoring.gain = (scoring.capped ? args.softcap : args.softmax_scale) * kLog2E;
  scoring.scale_gain = static_cast<float>(scoring.gain);
  scoring.tanh_gain = scoring.capped ? args.softmax_scale / args.softcap : 0;
  return scoring;
}

/// What they come to for one query row in one head.
struct RowScoring {
  Span keys;
  int position;
  float gain;
  float slope;
};

SIMT_DEVICE int position_of(const Arguments& args, int row, int q_len, int kv_len) {
  return args.top_left ? row : kv_len - q_len + row;
}

/// Neither end ever falls as the position rises.
SIMT_DEVICE Span visible_keys(const Arguments& args, int64_t position, int kv_len) {
  const int right = args.causal ? 0 : args.window_right;
  const int64_t begin = args.window_left < 0 ? 0 : position - args.window_left;
  const int64_t end = right < 0 ? kv_len : position + right + 1;
  return {static_cast<int>(clamped<int64_t>(begin, 0, kv_len)),
          static_cast<int>(clamped<int64_t>(end, 0, kv_len))};
}

/// In fp64, so that a row's gain is rounded only once.
SIMT_DEVICE double temperature_at(const Arguments& args, int position) {
  if (args.temperature_len <= 0 || position <= args.temperature_len) return 1;
  return log2(static_cast<double>(position)) / log2(static_cast<double>(args.temperature_len));
}

SIMT_DEVICE RowScoring row_scoring(const Arguments& args, const Scoring& scoring, int64_t request,
                                   int64_t head, int position, int kv_len) {
  const AlibiSlopes& slopes = args.alibi_slopes;
  const float slope =
      scoring.biased ? slopes.data[request * slopes.request_stride + head * slopes.head_stride] : 0;
  return {visible_keys(args, position, kv_len), position,
          static_cast<float>(scoring.gain * temperature_at(args, position)),
          static_cast<float>(slope * kLog2E)};
}

/// Turns one row's dot products with the keys `key_of(i)` into scores: scale, cap, temperature, ALiBi, mask.
/// The product is rounded so that the largest score, less the maximum taken from it, is exactly 0.
template <int kCount, class KeyOf>
SIMT_DEVICE void score_keys(const Scoring& scoring, const RowScoring& row, float (&x)[kCount], KeyOf key_of) {
  if (scoring.capped) {
    SIMT_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = tanhf(x[i] * scoring.tanh_gain);
  }
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = simt::rounded_product(x[i], row.gain);
  if (scoring.biased) {
    SIMT_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] -= row.slope * fabsf(static_cast<float>(row.position - key_of(i)));
  }
  SIMT_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = row.keys.holds(key_of(i)) ? x[i] : -kInfinity;
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
