// Formats in which a row is small codes with a scale for each block of columns. One description covers them
// all. docs/reference/scaled-caches.md defines it.
#pragma once

#include <span>
#include <string>

#include "problem/tensor/dtype.hpp"

namespace attnfuzz {

/// e2m1 has a block's even columns in the low nibbles. uint4 stands for its value less 8, and has the first
/// half of a block in the low nibbles, as ggml's q4_0 does.
enum class Code { int8, e4m3, e2m1, uint4 };
constexpr auto names(Code) { return std::array{"int8", "e4m3", "e2m1", "uint4"}; }

enum class ScaleType { fp32, fp16, e4m3, e8m0 };
constexpr auto names(ScaleType) { return std::array{"fp32", "fp16", "e4m3", "e8m0"}; }

/// `apart` is a tensor of their own. `interleaved` is the same, but V's scales of four slots alternate.
enum class ScalePlace { apart, interleaved, after_codes, before_each_block, page_end };
constexpr auto names(ScalePlace) {
  return std::array{"apart", "interleaved", "after_codes", "before_each_block", "page_end"};
}

struct ScaledFormat {
  Code code = Code::int8;
  int block = 0;  ///< The columns that share a scale. 0 means all of a row's codes.
  ScaleType scale = ScaleType::fp32;
  ScalePlace place = ScalePlace::apart;
  int wide_columns = 0;        ///< The last columns are bf16, and have no scale.
  bool powers_of_two = false;  ///< Every scale is one, although its type holds other numbers.
  bool has_descale = false;    ///< One more factor multiplies the whole tensor.

  bool has_scale_tensor() const { return place == ScalePlace::apart || place == ScalePlace::interleaved; }
  bool operator==(const ScaledFormat&) const = default;
};

struct NamedFormat {
  const char* name = nullptr;
  ScaledFormat format;
};

// clang-format off
inline constexpr auto kNamedFormats = std::to_array<NamedFormat>({
    {"int8",              {Code::int8,  0,   ScaleType::fp32, ScalePlace::apart}},
    {"int8_inline",       {Code::int8,  0,   ScaleType::fp32, ScalePlace::after_codes}},
    {"fp8",               {Code::e4m3,  0,   ScaleType::fp32, ScalePlace::apart}},
    {"fp8_inline",        {Code::e4m3,  0,   ScaleType::fp32, ScalePlace::after_codes}},
    {"mxfp8",             {Code::e4m3,  32,  ScaleType::e8m0, ScalePlace::apart}},
    {"mxfp4",             {Code::e2m1,  32,  ScaleType::e8m0, ScalePlace::apart}},
    {"nvfp4",             {Code::e2m1,  16,  ScaleType::e4m3, ScalePlace::apart,       0, false, true}},
    {"nvfp4_interleaved", {Code::e2m1,  16,  ScaleType::e4m3, ScalePlace::interleaved, 0, false, true}},
    {"q8_0",              {Code::int8,  32,  ScaleType::fp16, ScalePlace::before_each_block}},
    {"q4_0",              {Code::uint4, 32,  ScaleType::fp16, ScalePlace::before_each_block}},
    {"flashmla_656",      {Code::e4m3,  128, ScaleType::fp32, ScalePlace::after_codes, 64, true}},
    {"flashmla_584",      {Code::e4m3,  64,  ScaleType::e8m0, ScalePlace::page_end,    64}},
    {"flashmla_528",      {Code::e4m3,  32,  ScaleType::e8m0, ScalePlace::after_codes}}});
// clang-format on

/// The format's name in that table, or else a description.
std::string text_of(const ScaledFormat& format);

class Field;
class Members;
/// Reads a name or an object.
ScaledFormat read_format(const Field& field);
/// Reads or writes one format, or a list of them.
void format_member(Members& m, const char* key, ScaledFormat& format);
void formats_member(Members& m, const char* key, std::vector<ScaledFormat>& formats);

constexpr int bytes_of(ScaleType type) {
  return type == ScaleType::fp32 ? 4 : type == ScaleType::fp16 ? 2 : 1;
}

float code_value(Code code, unsigned bits);
/// Rounds to the nearest code, with ties to even, and saturates.
unsigned nearest_code(Code code, float value);
/// The magnitude to which a writer maps a block's largest element.
float largest_code(Code code);
/// The distance between the two codes on either side of this magnitude.
float code_step(Code code, float magnitude);
float load_scale(ScaleType type, const std::byte* source);

/// A format applied to rows of one size. Such a row is handled in a *plain order*, whatever the format's
/// place: its codes, then its scales, and then its wide columns.
class ScaledRows {
 public:
  /// Says why rows of this size cannot have the format, or returns an empty text.
  static std::string misfit(const ScaledFormat& format, int columns);

  ScaledRows(const ScaledFormat& format, int columns);

  const ScaledFormat& format() const { return format_; }
  int columns() const { return columns_; }
  int block() const { return block_; }
  int blocks() const { return coded_ / block_; }
  int plain_bytes() const { return code_bytes_ + scale_bytes() + wide_bytes(); }
  /// The size of the last axis of the tensor that holds the codes.
  int stored_bytes() const { return data_bytes() + (format_.has_scale_tensor() ? 0 : padded_scale_bytes()); }
  /// At the end of a page, each row's scales take a multiple of 8 bytes.
  int padded_scale_bytes() const {
    return format_.place == ScalePlace::page_end ? (scale_bytes() + 7) / 8 * 8 : scale_bytes();
  }
  int data_bytes() const { return code_bytes_ + wide_bytes(); }

  /// A run of a row's bytes that lie together, in the plain order and in memory.
  struct Piece {
    int plain;
    int bytes;
    int stored;  ///< Its offset in the stored row, or the index of its block if it is a scale outside the
                 ///< row.
    bool is_outside = false;
  };
  const std::vector<Piece>& pieces() const { return pieces_; }

  float code_at(const std::byte* plain, int column) const;
  int scale_offset(int block) const { return code_bytes_ + block * bytes_of(format_.scale); }
  float scale_at(const std::byte* plain, int block) const {
    return load_scale(format_.scale, plain + scale_offset(block));
  }
  /// Each value is its code times its scale. That is exact in fp32 for any scale that quantise() makes.
  void dequantise(const std::byte* plain, std::span<float> values) const;
  /// `noise` makes each scale up to twice as large as it has to be, so that neighbouring scales differ. This
  /// is part of the case format.
  void quantise(std::span<const float> values, std::uint64_t noise, std::byte* plain) const;

 private:
  int scale_bytes() const { return blocks() * bytes_of(format_.scale); }
  int wide_bytes() const { return 2 * format_.wide_columns; }
  /// The byte that holds a column's code, and the position of its lowest bit.
  std::pair<int, unsigned> bits_of(int column) const;

  ScaledFormat format_;
  int columns_;
  int coded_;
  int block_;
  int code_bytes_;
  std::vector<Piece> pieces_;
};

}  // namespace attnfuzz
