// A case of the merge, which joins two partial results of attention. See docs/reference/merge.md.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "problem/tensor/contract.hpp"
#include "problem/tensor/layout.hpp"

namespace attnfuzz::merge {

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
  float lse_level = 0;   ///< A row's larger log-sum-exp is near this level.
  float lse_spread = 4;  ///< It lies within this distance of the level.
  float lse_gap = 4;     ///< The other log-sum-exp is up to this far below it.
  PartPattern pattern = PartPattern::uniform;
  float gain = 1;
  EnumSet<EmptyParts> empty{EmptyParts::neither};         ///< Each row draws one of these.
  EnumSet<EmptyLse> empty_lse{EmptyLse::minus_infinity};  ///< Each empty part draws one of these.
  std::optional<Filler> empty_output;                     ///< What an empty part holds. The default is zeros.

  bool operator==(const MergeValues&) const = default;
};

struct Case {
  Dtype dtype = Dtype::bf16;   ///< The output's type, and the parts' too unless fp32_partials is set.
  bool fp32_partials = false;  ///< This needs a 16-bit output.
  int tokens = 1;
  int heads = 1;
  int head_dim = 64;
  bool with_lse = false;
  MergeValues values;
  std::array<Layout, names(MergeTensor{}).size()> layouts;
  Guard guard{};
  Launch launch{};  ///< A merge is never captured in a graph.

  Layout& layout(MergeTensor tensor) { return layouts.at(static_cast<std::size_t>(tensor)); }
  const Layout& layout(MergeTensor tensor) const { return layouts.at(static_cast<std::size_t>(tensor)); }
  bool has(MergeTensor tensor) const { return tensor != MergeTensor::lse || with_lse; }
  Dtype dtype_of(MergeTensor tensor) const {
    return is_lse(tensor) || (fp32_partials && tensor != MergeTensor::out) ? Dtype::fp32 : dtype;
  }
  bool operator==(const Case&) const = default;
};

inline constexpr int kMergeRows = 1 << 22;      ///< The limit on tokens times heads, and on each alone.
inline constexpr int kMergeElements = 1 << 26;  ///< The limit for a tensor. Its buffer may span twice that.
inline constexpr float kMergeValue = 0x1p100F;  ///< The limit on the gain, level, spread and gap.

/// One head of one token.
struct MergeRow {
  std::int64_t token = 0;
  int head = 0;
};

// These two are part of the case format. `part` is 0 for a and 1 for b.
float part_lse(const MergeValues& values, int part, MergeRow row);
/// Writes the values of a part that is not empty, not yet rounded to its type.
void fill_part(const MergeValues& values, int part, MergeRow row, std::span<float> columns);

/// The case's layouts must be valid. `order` gives the axes of a log-sum-exp.
Geometry geometry_of(const Case& c, MergeTensor tensor, LseLayout order);

/// The features that a subject has unless its contract lists them under "without".
inline constexpr Features kExpected{Feature::one_empty, Feature::both_empty, Feature::empty_batch,
                                    Feature::strides, Feature::stream};

/// A merge kernel is never probed, so whatever its contract file leaves out has these values.
struct Contract : TensorContract {
  Contract() {
    features = kExpected | Features{Feature::merge};
    dtypes = {Dtype::fp16, Dtype::bf16};
    head_dims.multiple_of = 8;
  }

  int max_tokens = kMergeRows;
  int max_heads = kMergeRows;
  LseLayout lse_layout = LseLayout::ht;

  bool operator==(const Contract&) const = default;
};

struct Operation {
  using Case = merge::Case;
  using Contract = merge::Contract;
  static constexpr OperationInfo kInfo{.subject = "a merge kernel",
                                       .case_key = "merge",
                                       .marker = Feature::merge,
                                       .features = kMergeFeatures,
                                       .expected = kExpected,
                                       .fuzz_target = "merge",
                                       .item = "token"};
};

// problem/case.hpp and problem/contract.hpp describe these.
void members(Members& root, Case& c);
void validate(const Case& c);
Features features_used(const Case& c);
std::int64_t work_of(const Case& c);
std::vector<CallSizes> sizes_of(const Case& c);
std::vector<std::string> describe(const Case& c);
void members(Members& m, Contract& contract);
Violation violation(const Contract& contract, const Case& c);
Exclusions exclusions_of(const Contract& stated, const Contract& found);

}  // namespace attnfuzz::merge
