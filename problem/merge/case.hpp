// Two partial results of attention for a subject to merge, as plain data. See docs/merge.md.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "problem/attention/semantics.hpp"
#include "problem/feature.hpp"
#include "problem/result/verdict.hpp"
#include "problem/tensor/layout.hpp"

namespace attnfuzz {

// These are in case.hpp, which includes this file.
enum class Filler;
enum class Guard;
enum class Launch;

enum class MergeTensor { a, b, out, a_lse, b_lse, lse };
constexpr auto names(MergeTensor) { return std::array{"a", "b", "out", "a_lse", "b_lse", "lse"}; }
constexpr bool is_lse(MergeTensor tensor) { return tensor >= MergeTensor::a_lse; }
constexpr bool is_result(MergeTensor tensor) {
  return tensor == MergeTensor::out || tensor == MergeTensor::lse;
}

/// Which parts of a row saw no key.
enum class EmptyParts { neither, a, b, both };
constexpr auto names(EmptyParts) { return std::array{"neither", "a", "b", "both"}; }

/// With `weights`, a is 1 in even columns and b in odd ones, so the output is the weights. With `opposite`, b
/// is -a.
enum class PartPattern { uniform, weights, opposite };
constexpr auto names(PartPattern) { return std::array{"uniform", "weights", "opposite"}; }

/// Every element is a pure function of these, its token, its head and its column.
struct MergeValues {
  std::uint32_t seed = 0;
  float lse_level = 0;   ///< The larger log-sum-exp of a row lies within `lse_spread` of this,
  float lse_spread = 4;  ///< and the other up to `lse_gap` below it.
  float lse_gap = 4;
  PartPattern pattern = PartPattern::uniform;
  float gain = 1;
  EnumSet<EmptyParts> empty{EmptyParts::neither};         ///< Each row draws one of these,
  EnumSet<EmptyLse> empty_lse{EmptyLse::minus_infinity};  ///< and each empty part one of these.
  std::optional<Filler> empty_output;                     ///< Unset is zeros.

  bool operator==(const MergeValues&) const = default;
};

struct MergeCase {
  Dtype dtype = Dtype::bf16;   ///< Of the output, and of the parts unless the next is set.
  bool fp32_partials = false;  ///< Only with a 16-bit output.
  int tokens = 1;
  int heads = 1;
  int head_dim = 64;
  bool with_lse = false;
  MergeValues values;
  std::array<Layout, names(MergeTensor{}).size()> layouts;
  Guard guard{};
  Launch launch{};  ///< Not a graph.

  Layout& layout(MergeTensor tensor) { return layouts.at(static_cast<std::size_t>(tensor)); }
  const Layout& layout(MergeTensor tensor) const { return layouts.at(static_cast<std::size_t>(tensor)); }
  bool has(MergeTensor tensor) const { return tensor != MergeTensor::lse || with_lse; }
  Dtype dtype_of(MergeTensor tensor) const {
    return is_lse(tensor) || (fp32_partials && tensor != MergeTensor::out) ? Dtype::fp32 : dtype;
  }
  bool operator==(const MergeCase&) const = default;
};

namespace limits {
inline constexpr int kMergeRows = 1 << 22;      ///< Tokens times heads, and each alone.
inline constexpr int kMergeElements = 1 << 26;  ///< Of one tensor; its buffer may span twice as many.
inline constexpr float kMergeValue = 0x1p100F;  ///< Of the gain, and the level, spread and gap.
}  // namespace limits

/// One head of one token.
struct MergeRow {
  std::int64_t token = 0;
  int head = 0;
};

// These two are part of the case format. `part` is 0 for a and 1 for b.
float part_lse(const MergeValues& values, int part, MergeRow row);
/// What the part holds unless it is empty, not yet rounded to its type.
void fill_part(const MergeValues& values, int part, MergeRow row, std::span<float> columns);

/// The case's layouts must be valid. `order` is that of the axes of a log-sum-exp.
Geometry geometry_of(const MergeCase& c, MergeTensor tensor, LseLayout order);

/// Throws an Error that names the field under `path` if the case is impossible or past a limit.
void validate(const MergeCase& c, const std::string& path);

// These take a valid case.
Features features_used(const MergeCase& c);
std::int64_t work_of(const MergeCase& c);

/// One line, such as "3 tokens, 2 heads of 64, bf16, a or b empty (+inf)".
std::string describe(const MergeCase& c);

/// Such as "token 0, head 0, column 1: got 0, exact 0.0588 +/- 0.0007".
std::string describe_merged(const Mismatch& mismatch, bool unwritten);

}  // namespace attnfuzz
