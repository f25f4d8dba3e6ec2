#include "problem/attention/mask.hpp"

#include <algorithm>
#include <limits>

#include "support/mix_bits.hpp"

namespace attnfuzz {
namespace {

constexpr int kBlock = 32;

std::uint64_t mixed(std::uint64_t bits, std::int64_t part) {
  return mix_bits(bits + kGoldenStep + static_cast<std::uint64_t>(part));
}

}  // namespace

int parent_in_tree(const Mask& tree, int sequence, int node) {
  if (node < std::ssize(tree.parents)) return tree.parents[node];
  if (node == 0 || !tree.parents.empty()) return node - 1;
  const std::uint64_t request_bits = mixed(tree.seed, sequence);
  const std::uint64_t bits = mixed(request_bits, node);
  // The sequence's bits choose a bushy, a deep or a binary tree.
  if (request_bits % 3 == 0) return static_cast<int>(bits % static_cast<unsigned>(node));
  return request_bits % 3 == 1 ? std::max(node - 1 - static_cast<int>(bits % 3), 0) : (node - 1) / 2;
}

MaskRow::MaskRow(const Mask& mask, int sequence, int head, int row, std::int64_t position, int kv_len)
    : mask_(mask), row_(mask.broadcast.has(Axis::token) ? 0 : row), first_node_(position - row) {
  if (mask.pattern == MaskPattern::tree) {
    on_path_.resize(row + 1);
    for (int node = row; node >= 0; node = parent_in_tree(mask, sequence, node)) on_path_[node] = true;
  }
  const std::uint64_t request_bits = mixed(mask.seed, mask.broadcast.has(Axis::batch) ? 0 : sequence);
  const int keys = std::max(kv_len, 1);
  if (mask.broadcast.has(Axis::token)) position = mask.pattern == MaskPattern::leading ? keys : 0;
  own_key_ = static_cast<int>(std::clamp<std::int64_t>(position, 0, keys - 1));
  edge_ = static_cast<int>(request_bits % static_cast<unsigned>(keys));
  head_bits_ = mixed(request_bits, mask.broadcast.has(Axis::head) ? 0 : head);
  row_bits_ = mixed(head_bits_, row_);
}

bool MaskRow::hides(int key) const {
  if (mask_.pattern == MaskPattern::tree) {
    const std::int64_t node = key - first_node_;
    return node > row_ || (node >= 0 && !on_path_[node]);
  }
  if (mask_.empty_rows && row_bits_ % 4 == 0) return true;
  if (key == own_key_ || mask_.broadcast.has(Axis::column)) return false;
  switch (mask_.pattern) {
    case MaskPattern::none:
    case MaskPattern::tree: break;
    case MaskPattern::random: return mixed(row_bits_, key) % 4 == 0;
    case MaskPattern::sparse: return mixed(row_bits_, key) % 16 != 0;
    case MaskPattern::leading: return key < edge_;
    case MaskPattern::trailing: return key > edge_;
    case MaskPattern::blocks: return mixed(mixed(~head_bits_, row_ / kBlock), key / kBlock) % 2 == 0;
  }
  return false;
}

float MaskRow::value(int key, Dtype dtype) const {
  const bool additive = mask_.type != MaskType::boolean;
  if (!hides(key)) {
    const std::uint64_t bits = mixed(row_bits_, mask_.broadcast.has(Axis::column) ? 0 : key) >> 48U;
    return additive ? static_cast<float>(static_cast<int>(bits) - 0x8000) * 0x1p-15F * mask_.bias : 0;
  }
  if (!additive || mask_.hidden == Hidden::minus_infinity) return -std::numeric_limits<float>::infinity();
  return mask_.hidden == Hidden::lowest ? -static_cast<float>(largest_finite(dtype)) : -10000;
}

}  // namespace attnfuzz
