#include "problem/tensor/scaled_format.hpp"

#include <fmt/format.h>

#include <cmath>

#include "support/mix_bits.hpp"

namespace attnfuzz {
namespace {

constexpr std::array kE2m1Magnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
constexpr int kE8m0Bias = 127;
constexpr int kUint4Zero = 8;

constexpr int bits_in(Code code) { return code == Code::int8 || code == Code::e4m3 ? 8 : 4; }

/// Writes a scale near `wanted`. An fp32 scale keeps 16 bits, so that its product with any code is exact.
void store_scale(const ScaledFormat& format, float wanted, std::byte* target) {
  const float magnitude = std::clamp(std::abs(wanted), 0x1p-24F, 0x1p24F);
  const int exponent = std::ilogb(magnitude);
  const float scale = std::copysign(format.powers_of_two ? std::ldexp(1.0F, exponent) : magnitude, wanted);
  const auto within = [&](Dtype dtype, double least) {
    const float kept = std::max(std::abs(saturated(dtype, scale)), static_cast<float>(least));
    store(dtype, std::copysign(kept, scale), target);
  };
  switch (format.scale) {
    case ScaleType::fp32:
      return store(Dtype::fp32, std::bit_cast<float>(std::bit_cast<std::uint32_t>(scale) & ~0xffU), target);
    case ScaleType::fp16: return within(Dtype::fp16, smallest_normal(Dtype::fp16));
    case ScaleType::e4m3: return within(Dtype::e4m3, smallest_step(Dtype::e4m3));
    case ScaleType::e8m0: *target = static_cast<std::byte>(exponent + kE8m0Bias);
  }
}

}  // namespace

float code_value(Code code, unsigned bits) {
  switch (code) {
    case Code::int8: return static_cast<std::int8_t>(bits);
    case Code::e4m3: return fp8_to_float(Dtype::e4m3, bits);
    case Code::e2m1: return (bits & 8U) != 0 ? -kE2m1Magnitudes.at(bits & 7U) : kE2m1Magnitudes.at(bits & 7U);
    case Code::uint4: break;
  }
  return static_cast<float>(static_cast<int>(bits & 15U) - kUint4Zero);
}

float largest_code(Code code) {
  return std::array{127.0F, 448.0F, 6.0F, 8.0F}.at(static_cast<std::size_t>(code));
}

float code_step(Code code, float magnitude) {
  if (code == Code::e4m3) return std::ldexp(1.0F, std::ilogb(std::clamp(magnitude, 0x1p-6F, 448.0F)) - 3);
  return code == Code::e2m1 ? std::ldexp(1.0F, std::ilogb(std::clamp(magnitude, 1.0F, 6.0F)) - 1) : 1;
}

unsigned nearest_code(Code code, float value) {
  const auto whole = [&](float low, float high) {
    return static_cast<int>(std::nearbyint(std::clamp(value, low, high)));
  };
  switch (code) {
    case Code::int8: return static_cast<std::uint8_t>(whole(-128, 127));
    case Code::e4m3: return float_to_fp8(Dtype::e4m3, saturated(Dtype::e4m3, value));
    case Code::uint4: return whole(-kUint4Zero, kUint4Zero - 1) + kUint4Zero;
    case Code::e2m1: break;
  }
  const float magnitude = std::min(std::abs(value), kE2m1Magnitudes.back());
  const float step = code_step(code, magnitude);
  const auto index =
      std::ranges::find(kE2m1Magnitudes, std::nearbyint(magnitude / step) * step) - kE2m1Magnitudes.begin();
  return static_cast<unsigned>(index) | (std::signbit(value) ? 8U : 0U);
}

float load_scale(ScaleType type, const std::byte* source) {
  switch (type) {
    case ScaleType::fp32: return load(Dtype::fp32, source);
    case ScaleType::fp16: return load(Dtype::fp16, source);
    case ScaleType::e4m3: return load(Dtype::e4m3, source);
    case ScaleType::e8m0: break;
  }
  const int bits = static_cast<int>(*source);
  return bits == 0xff ? NAN : std::ldexp(1.0F, bits - kE8m0Bias);
}

std::string ScaledRows::misfit(const ScaledFormat& format, int columns) {
  const int coded = columns - format.wide_columns;
  if (coded <= 0)
    return fmt::format("is {}, but {} columns of the format are bf16", columns, format.wide_columns);
  const int block = format.block > 0 ? format.block : coded;
  const std::string less =
      format.wide_columns > 0 ? fmt::format(" less {} bf16 columns", format.wide_columns) : "";
  if (coded % block != 0)
    return fmt::format("is {}{}, which the format's block of {} does not divide", columns, less, block);
  if (block * bits_in(format.code) % 8 != 0)
    return fmt::format("is {}{}, which gives 4-bit codes a block of odd size", columns, less);
  return "";
}

ScaledRows::ScaledRows(const ScaledFormat& format, int columns)
    : format_(format),
      columns_(columns),
      coded_(columns - format.wide_columns),
      block_(format.block > 0 ? format.block : coded_),
      code_bytes_(coded_ * bits_in(format.code) / 8) {
  if (format.place == ScalePlace::after_codes) {
    pieces_ = {{0, plain_bytes(), 0}};
    return;
  }
  const int of_scale = bytes_of(format.scale);
  const int of_block = code_bytes_ / blocks();
  const bool is_inside = format.place == ScalePlace::before_each_block;
  if (!is_inside) pieces_.push_back({0, code_bytes_, 0});
  for (int b = 0; b < blocks(); ++b) {
    const int start = b * (of_scale + of_block);
    pieces_.push_back({code_bytes_ + b * of_scale, of_scale, is_inside ? start : b, !is_inside});
    if (is_inside) pieces_.push_back({b * of_block, of_block, start + of_scale});
  }
  if (wide_bytes() > 0)
    pieces_.push_back(
        {code_bytes_ + scale_bytes(), wide_bytes(), code_bytes_ + (is_inside ? scale_bytes() : 0)});
}

std::pair<int, unsigned> ScaledRows::bits_of(int column) const {
  if (bits_in(format_.code) == 8) return {column, 0};
  if (format_.code == Code::e2m1) return {column / 2, column % 2 * 4};
  const int half = block_ / 2;
  return {column / block_ * half + column % half, column % block_ / half * 4};
}

float ScaledRows::code_at(const std::byte* plain, int column) const {
  const auto [byte, shift] = bits_of(column);
  return code_value(format_.code, static_cast<unsigned>(plain[byte]) >> shift);
}

void ScaledRows::dequantise(const std::byte* plain, std::span<float> values) const {
  for (int b = 0; b < blocks(); ++b) {
    const float scale = scale_at(plain, b);
    for (int c = b * block_; c < (b + 1) * block_; ++c) values[c] = code_at(plain, c) * scale;
  }
  const std::byte* wide = plain + code_bytes_ + scale_bytes();
  for (int c = coded_; c < columns_; ++c, wide += 2) values[c] = load(Dtype::bf16, wide);
}

void ScaledRows::quantise(std::span<const float> values, std::uint64_t noise, std::byte* plain) const {
  std::fill_n(plain, code_bytes_, std::byte{0});
  for (int b = 0; b < blocks(); ++b) {
    const std::uint64_t bits = mix_bits(noise + (b + 1) * kGoldenStep);
    float largest = 0;
    for (int c = b * block_; c < (b + 1) * block_; ++c) largest = std::max(largest, std::abs(values[c]));
    float wanted = (largest > 0 ? largest : 1) / largest_code(format_.code) *
                   (1 + static_cast<float>(bits & 0xffffU) * 0x1p-16F);
    // A power of two is rounded down, and q4_0's scale has the sign that its block's extreme needs.
    if (format_.powers_of_two || format_.scale == ScaleType::e8m0) wanted *= 2;
    if (format_.code == Code::uint4 && format_.scale != ScaleType::e8m0 && (bits >> 16U) % 2 == 1)
      wanted = -wanted;
    store_scale(format_, wanted, plain + scale_offset(b));
    const float scale = scale_at(plain, b);
    for (int c = b * block_; c < (b + 1) * block_; ++c) {
      const auto [byte, shift] = bits_of(c);
      plain[byte] |= static_cast<std::byte>(nearest_code(format_.code, values[c] / scale) << shift);
    }
  }
  store_saturating(Dtype::bf16, values.subspan(coded_), plain + code_bytes_ + scale_bytes());
}

}  // namespace attnfuzz
