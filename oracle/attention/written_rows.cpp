#include "oracle/attention/written_rows.hpp"

#include <fmt/format.h>

#include <cmath>
#include <vector>

#include "oracle/rounding.hpp"

namespace attnfuzz::oracle {
namespace {

/// Covers a writer's fp32 arithmetic, with an approximate reciprocal of the scale.
constexpr double kWriterError = 0x1p-18;

/// How the scale of a writer can differ from a block's largest magnitude over the largest code.
struct ScaleErrors {
  double above = 0;  ///< Relative to that quotient.
  double below = 0;
  double floor = 0;      ///< A writer may raise any scale to this.
  double underflow = 0;  ///< The absolute error of storing a small scale.
  double in_codes = 0;   ///< The relative error of codes that were computed before the scale was rounded.
};

ScaleErrors errors_of(const ScaledFormat& format) {
  // FlashMLA keeps a scale above 1e-4 before it rounds up, and vLLM keeps an fp32 scale above 1e-6.
  if (format.scale == ScaleType::e8m0 || format.powers_of_two)
    return {.above = 1, .below = 0.25, .floor = 2e-4};
  if (format.scale == ScaleType::fp32) return {.floor = 1.01e-6};
  const Dtype dtype = format.scale == ScaleType::fp16 ? Dtype::fp16 : Dtype::e4m3;
  const double u = unit_roundoff(dtype);
  return {2 * u, 2 * u, smallest_step(dtype), smallest_step(dtype) / 2, dtype == Dtype::fp16 ? 2 * u : 0};
}

}  // namespace

double rotation_bound(Dtype dtype, double value, double other) {
  // Each product is at most the length of the pair, and is rounded at most once, as their sum is.
  const double in_fp32 = 4 * kEpsilon * std::hypot(value, other);
  return in_fp32 + std::max((std::abs(value) + in_fp32) * unit_roundoff(dtype), underflow_error(dtype, {}));
}

std::string judge_quantised_row(const ScaledRows& rows, const std::byte* plain, std::span<const float> given,
                                float descale) {
  const Code code = rows.format().code;
  const ScaleErrors errors = errors_of(rows.format());
  const double top = largest_code(code);
  // The positive codes of uint4 end one step before its negative ones.
  const double reach = code == Code::uint4 ? top - 1 : top;
  std::vector<float> got(given.size());
  rows.dequantise(plain, got);
  const auto wrong_column = [&](int c) {
    return fmt::format("column {}: it stands for {}, and the new value is {}", c, got[c] * descale, given[c]);
  };
  for (int b = 0, first = 0; b < rows.blocks(); ++b, first += rows.block()) {
    double largest = 0;
    for (const float value : given.subspan(first, rows.block()))
      largest = std::max<double>(largest, std::abs(value / descale));
    const double scale = std::abs(rows.scale_at(plain, b));
    const double coarsest =
        std::max(largest / reach * (1 + errors.above + kWriterError) + errors.underflow, errors.floor);
    if (!std::isfinite(scale) || (largest > 0 && scale > coarsest))
      return fmt::format("block {}: its scale is {}, but its values need at most {:.3g}", b,
                         rows.scale_at(plain, b), coarsest);
    for (int c = first; c < first + rows.block(); ++c) {
      const double wanted = std::abs(given[c] / descale);
      const double half_step =
          scale > 0 ? code_step(code, static_cast<float>(wanted / scale)) / 2 * scale : 0;
      const bool is_clipped = std::abs(rows.code_at(plain, c)) >= reach;
      const double clipping = is_clipped ? wanted * (1 - (1 - errors.below) * reach / top) : 0;
      const double bound =
          std::max(half_step, clipping) + wanted * (errors.in_codes + kWriterError) + top * errors.underflow;
      if (!(std::abs(got[c] - double{given[c]} / descale) <= bound))
        return fmt::format("{}; its code {} is not the nearest one under its scale {}", wrong_column(c),
                           rows.code_at(plain, c), rows.scale_at(plain, b));
    }
  }
  for (int c = rows.blocks() * rows.block(); c < rows.columns(); ++c) {
    if (got[c] != round_to(Dtype::bf16, given[c] / descale)) return wrong_column(c);
  }
  return "";
}

}  // namespace attnfuzz::oracle
