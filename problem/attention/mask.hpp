// An explicit mask over [request, head, row, key]. Like values.hpp, these functions are part of the case
// format.
#pragma once

#include <cstdint>
#include <vector>

#include "problem/tensor/dtype.hpp"
#include "problem/tensor/layout.hpp"

namespace attnfuzz {

/// All but `boolean` are added to the scores. `same` is Q's type.
enum class MaskType { boolean, same, fp16, bf16, fp32 };
constexpr auto names(MaskType) { return std::array{"bool", "same", "fp16", "bf16", "fp32"}; }

constexpr MaskType mask_type_of(Dtype dtype) { return static_cast<MaskType>(static_cast<int>(dtype) + 2); }

/// Chooses which keys are hidden. docs/reference/case-format.md defines each pattern.
enum class MaskPattern { none, random, sparse, leading, trailing, blocks, tree };
constexpr auto names(MaskPattern) {
  return std::array{"none", "random", "sparse", "leading", "trailing", "blocks", "tree"};
}

/// The value that an additive mask holds for a hidden key.
enum class Hidden { minus_infinity, lowest, minus_10000 };
constexpr auto names(Hidden) { return std::array{"-inf", "lowest", "-10000"}; }

/// How a broadcast axis is passed: with one entry, with a stride of 0, or left out if it is a leading axis.
enum class Broadcasting { size_one, expanded, squeezed };
constexpr auto names(Broadcasting) { return std::array{"size_one", "expanded", "squeezed"}; }

inline constexpr std::array kMaskAxes{Axis::batch, Axis::head, Axis::token, Axis::column};

struct Mask {
  MaskType type = MaskType::boolean;
  MaskPattern pattern = MaskPattern::random;
  std::uint32_t seed = 0;
  bool empty_rows = false;  ///< Hides about one row in four wholly. Other rows always see their own key.
  Hidden hidden = Hidden::minus_infinity;
  float bias = 0;           ///< The largest magnitude that an additive mask adds to a visible key.
  EnumSet<Axis> broadcast;  ///< The axes along which the mask is constant.
  Broadcasting broadcasting = Broadcasting::size_one;
  /// The parents of a tree's first nodes in every request, with -1 for none. Later nodes form a chain. If
  /// this is empty, the seed gives each sequence its own tree.
  std::vector<int> parents;

  /// The mask's element type. A boolean mask reaches the oracle as an additive one of Q's type.
  Dtype dtype(Dtype of_q) const {
    return type <= MaskType::same ? of_q : static_cast<Dtype>(static_cast<int>(type) - 2);
  }
  bool operator==(const Mask&) const = default;
};

/// Makes each request's rows the nodes of a draft tree. A node sees the keys before the first node, its
/// ancestors' keys and its own key. The other members of such a mask must keep their defaults.
inline Mask tree_mask(std::uint32_t seed, std::vector<int> parents = {}) {
  return {
      .pattern = MaskPattern::tree, .seed = seed, .broadcast = {Axis::head}, .parents = std::move(parents)};
}

/// Returns the node's parent, which is an earlier node, or -1 for a root.
int parent_in_tree(const Mask& tree, int sequence, int node);

/// One row of a mask. Along a broadcast axis, its coordinate is ignored.
class MaskRow {
 public:
  /// `position` is the index of the row's own key among its request's `kv_len` keys.
  MaskRow(const Mask& mask, int sequence, int head, int row, std::int64_t position, int kv_len);

  int own_key() const { return own_key_; }
  bool hides(int key) const;
  /// What is added to the key's score, not yet rounded to `dtype`.
  float value(int key, Dtype dtype) const;

 private:
  const Mask& mask_;
  int row_;
  int own_key_;
  int edge_;
  std::uint64_t head_bits_;
  std::uint64_t row_bits_;
  std::int64_t first_node_;  ///< The key of the tree's first node.
  std::vector<bool> on_path_;
};

}  // namespace attnfuzz
