// The options of a call, resolved for one row in one head. Only the soft cap is read from the call itself.
#pragma once

#include "oracle/answer.hpp"
#include "oracle/attention/geometry.hpp"

namespace attnfuzz::oracle {

struct RowRule {
  int kv_head = 0;
  KeyRange keys;           ///< The dense mask may hide more.
  double scale = 1;        ///< It includes the descales of Q and K.
  double temperature = 1;  ///< The factor on the capped score.
  double slope = 0;
  std::int64_t alibi_position = 0;
  double sink = -kInfinity;
  double lse_shift = 0;  ///< In base e. It is added only if the row has keys.
  int bias_head = 0;
  double bias_gain = 0;  ///< 0 without a dense mask.
  Descale descale;

  // Only fault models (see causes/hypothesis.hpp) set these.
  double slope_before_cap = 0;
  bool alibi_signed = false;
  bool bias_inverted = false;

  bool operator==(const RowRule&) const = default;
};

inline double scale_of(const Semantics& semantics) {
  return semantics.options.scale ? *semantics.options.scale : 1 / std::sqrt(semantics.heads.qk_size);
}

/// The multiple of the ALiBi slope that the subject's conventions add to the log-sum-exp.
inline double lse_slopes(const Semantics& semantics, const RequestInputs& request, std::int64_t row) {
  const Options& options = semantics.options;
  const bool is_plain_causal = options.window_left < 0 && (options.causal || options.window_right == 0);
  const AlibiShift shift = semantics.conventions.alibi_shift;
  if (!(shift == AlibiShift::position_without_window ? is_plain_causal : options.causal)) return 0;
  switch (shift) {
    case AlibiShift::none: break;
    case AlibiShift::position:
    case AlibiShift::position_without_window: return static_cast<double>(position(options, request, row));
    case AlibiShift::length_difference: return static_cast<double>(request.kv_len - request.q_len);
    case AlibiShift::row: return static_cast<double>(row);
  }
  return 0;
}

inline RowRule rule_of(const Semantics& semantics, const RequestInputs& request, const RowId& id) {
  const Options& options = semantics.options;
  const std::int64_t own = position(options, request, id.row);
  const double slope = request.slopes.empty() ? 0 : request.slopes[id.head];
  const int kv_head = id.head / semantics.heads.group();
  const Descale descale = request.descales.of(kv_head);
  return {.kv_head = kv_head,
          .keys = visible(options, request, id.row),
          .scale = scale_of(semantics) * descale.q * descale.k,
          .temperature = temperature_factor(options, own),
          .slope = slope,
          .alibi_position = own,
          .sink = options.sinks.empty() ? -kInfinity : options.sinks[id.head],
          .lse_shift = slope * lse_slopes(semantics, request, id.row),
          .bias_head = id.head,
          .bias_gain = request.bias.data != nullptr ? 1.0 : 0.0,
          .descale = descale};
}

}  // namespace attnfuzz::oracle
