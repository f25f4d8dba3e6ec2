// The score and mask options, for all kernels. Scores are kept multiplied by log2(e), ready for exp2.
#pragma once

#include <numbers>

#include "common.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

constexpr double kLog2E = std::numbers::log2e;
constexpr float kLn2 = std::numbers::ln2_v<float>;

/// The half-open range of keys [begin, end).
struct Span {
  int begin;
  int end;

  SIMT_DEVICE bool holds(int key) const { return key >= begin && key < end; }
  SIMT_DEVICE Span within(Span limits) const {
    return {clamped(begin, limits.begin, limits.end), clamped(end, limits.begin, limits.end)};
  }
};

/// The score options of a call, precomputed on the host.
struct Scoring {
  bool capped;
  bool biased;
  float scale_gain;  ///< `gain`, rounded.
  double tanh_gain;  ///< Multiplies a descaled dot product to give the argument of the cap's tanh.
  double gain;       ///< Multiplies a descaled dot product, or its tanh if capped, to give a score.
};

inline Scoring scoring_of(const Arguments& args) {
  Scoring scoring{};
  scoring.capped = args.softcap > 0;
  scoring.biased = args.alibi_slopes.data != nullptr;
  scoring.gain = (scoring.capped ? args.softcap : args.softmax_scale) * kLog2E;
  scoring.scale_gain = static_cast<float>(scoring.gain);
  scoring.tanh_gain = scoring.capped ? double{args.softmax_scale} / args.softcap : 0;
  return scoring;
}

/// The score and mask options, resolved for one query row in one head.
struct RowScoring {
  Span keys;
  int position;
  float gain;
  float slope;
};

SIMT_DEVICE int position_of(const Arguments& args, int row, int q_len, int kv_len) {
  return args.top_left ? row : kv_len - q_len + row;
}

/// A negative position lies in a chunk without keys.
SIMT_DEVICE Span chunk_around(int position, int chunk, int kv_len) {
  if (chunk == 0) return {0, kv_len};
  if (position < 0) return {0, 0};
  const int begin = lesser(position / chunk * chunk, kv_len);
  return {begin, begin + lesser(chunk, kv_len - begin)};
}

/// The keys that a row sees before any tree mask applies. Neither end decreases as the position increases.
SIMT_DEVICE Span visible_keys(const Arguments& args, int position, int kv_len) {
  const int64_t right = args.causal && args.tree_mask.data == nullptr ? 0 : args.window_right;
  const int64_t begin = args.window_left < 0 ? 0 : int64_t{position} - args.window_left;
  const int64_t end = right < 0 ? kv_len : position + right + 1;
  const Span chunk = chunk_around(position, args.chunk, kv_len);
  return {static_cast<int>(clamped<int64_t>(begin, chunk.begin, chunk.end)),
          static_cast<int>(clamped<int64_t>(end, chunk.begin, chunk.end))};
}

/// This is computed in fp64, so that a row's gain is rounded only once.
SIMT_DEVICE double temperature_at(const Arguments& args, int position) {
  if (args.temperature_len <= 0 || position <= args.temperature_len) return 1;
  return log2(static_cast<double>(position)) / log2(static_cast<double>(args.temperature_len));
}

/// `descale` is the product of the descales of Q and K.
SIMT_DEVICE RowScoring row_scoring(const Arguments& args, const Scoring& scoring, int64_t request,
                                   int64_t head, int position, int kv_len, double descale) {
  const AlibiSlopes& slopes = args.alibi_slopes;
  const float slope =
      scoring.biased ? slopes.data[request * slopes.request_stride + head * slopes.head_stride] : 0;
  const double gain = scoring.capped ? scoring.gain : scoring.gain * descale;
  return {visible_keys(args, position, kv_len), position,
          static_cast<float>(gain * temperature_at(args, position)), static_cast<float>(slope * kLog2E)};
}

/// Turns one row's dot products with the keys `key_of(i)` into scores: scale, cap, temperature, ALiBi, mask.
/// The product is rounded, not fused with a later subtraction, so that the top score minus the maximum is 0.
template <int kCount, class KeyOf>
SIMT_DEVICE void score_keys(const Scoring& scoring, float tanh_gain, const RowScoring& row,
                            float (&x)[kCount], KeyOf key_of) {
  if (scoring.capped) {
    SIMT_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = tanhf(x[i] * tanh_gain);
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
