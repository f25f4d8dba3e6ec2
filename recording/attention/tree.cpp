#include "recording/attention/tree.hpp"

#include <algorithm>
#include <cmath>

#include "problem/attention/validate.hpp"
#include "recording/attention/mask.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

/// vLLM adds this kind of mask to the scores of the draft's keys, on top of its causal mask.
bool is_vllm_bias(const Array& mask) { return is_spelled(mask.name, "qq_bias tree_attn_bias"); }

std::int64_t width_of(TreeKeys keys, const Lengths& lengths, std::size_t request) {
  return (keys == TreeKeys::all ? lengths.kv : lengths.q)[request].len;
}

/// Lays the requests' masks end to end, and returns how many elements they take.
std::int64_t lay_flat(Tree& tree, const Lengths& lengths) {
  tree.blocks.clear();
  std::int64_t end = 0;
  for (std::size_t b = 0; b < lengths.q.size(); ++b) {
    const std::int64_t width = width_of(tree.keys, lengths, b);
    tree.blocks.push_back({end, width});
    end = saturating_sum(end, round_up(lengths.q[b].len * width, tree.in_bits ? 8 : 1));
  }
  return tree.in_bits ? end / 8 : end;
}

/// Moves the blocks to the stated offsets. Returns false unless each exactly reaches the next offset.
bool follow_offsets(Tree& tree, const Array& offsets, const Lengths& lengths) {
  const std::vector<double> starts = offsets.values(limits::kRequests + 1);
  if (starts.size() <= lengths.q.size()) return false;
  for (std::size_t b = 0; b < lengths.q.size(); ++b) {
    const auto size = static_cast<double>(lengths.q[b].len * tree.blocks[b].row_stride);
    if (!(starts[b] >= 0 && starts[b + 1] - starts[b] == size &&
          starts[b + 1] <= static_cast<double>(tree.array.count()) && starts[b] == std::floor(starts[b])))
      return false;
    tree.blocks[b].first = static_cast<std::int64_t>(starts[b]);
  }
  return true;
}

Tree flat_tree(Tree tree, const Array* offsets, const Lengths& lengths, std::optional<TreeKeys> stated) {
  // FlashInfer's offsets for a packed mask may count bits or bytes, so only the lengths are used.
  if (tree.in_bits) offsets = nullptr;
  tree.keys = stated.value_or(TreeKeys::all);
  const std::int64_t usual = lay_flat(tree, lengths);
  for (const TreeKeys keys : every<TreeKeys>()) {
    if (stated.value_or(keys) != keys) continue;
    tree.keys = keys;
    const std::int64_t needed = lay_flat(tree, lengths);
    if (offsets != nullptr ? follow_offsets(tree, *offsets, lengths) : needed == tree.array.count())
      return tree;
  }
  if (offsets != nullptr) {
    reject(
        "{0} does not divide {1} into a block of rows times keys for each request; to use the lengths "
        "instead, give --ignore {0}",
        offsets->name, tree.array.title());
  }
  reject(
      "{} must have a block of rows times keys for each request, which takes {}; a longer mask needs "
      "mask_indptr",
      tree.array.title(), counted(usual, tree.in_bits ? "byte" : "element"));
}

Tree padded_tree(Tree tree, const Lengths& lengths, std::optional<TreeKeys> stated) {
  Array mask = tree.array;
  if (mask.rank() == 4 && mask.shape[1] == 1) mask = mask.at(1, 0);
  if (mask.rank() == 2) mask = mask.with_new_axis(0);
  const std::int64_t batch = std::ssize(lengths.q);
  const std::int64_t rows = longest_of(lengths.q);
  const std::int64_t keys = longest_of(lengths.kv);
  const bool batched = mask.rank() == 3 && (mask.shape[0] == 1 || mask.shape[0] == batch) && !tree.in_bits;
  // A shared mask with extra rows may be indexed across all requests, so it needs --tree-keys.
  const bool has_rows =
      batched && (mask.shape[1] == rows || (mask.shape[1] > rows && (stated || mask.shape[0] == batch)));
  const bool of_all = has_rows && stated != TreeKeys::draft && mask.shape[2] >= keys;
  const bool of_draft = has_rows && stated != TreeKeys::all && mask.shape[2] == mask.shape[1];
  if (!of_all && !of_draft) {
    reject(
        "{} must be [requests, rows, keys], which is {}; or [rows, rows] for the draft's own keys; or flat",
        tree.array.title(), shape_text({batch, rows, keys}));
  }
  if (of_all && of_draft && !std::ranges::equal(lengths.q, lengths.kv, {}, &Place::len, &Place::len)) {
    throw Error(tree.array.title() +
                " can start at each request's first key, or at its draft's; give --tree-keys all or "
                "--tree-keys draft");
  }
  tree.keys = of_all ? TreeKeys::all : TreeKeys::draft;
  tree.key_stride = mask.strides[2];
  for (std::int64_t b = 0; b < batch; ++b)
    tree.blocks.push_back({mask.shape[0] == 1 ? 0 : b * mask.strides[0], mask.strides[1]});
  return tree;
}

/// Reads a tree mask as a term that is added to the scores.
class TreeTerms {
 public:
  TreeTerms(const Tree& tree, const Settings& settings)
      : tree_(tree),
        bytes_(tree.array.bytes()),
        truth_(settings.mask_true == MaskTrue::hides ? MaskTrue::hides : MaskTrue::keeps) {
    const bool adds = is_vllm_bias(tree.array) || settings.mask_true == MaskTrue::adds;
    const Grid flat{{{.column = {tree.array.count(), 1}}, tree.array}};
    // A floating-point mask of only zeros may be additive, so it must have a one to count as boolean.
    if (tree.array.storage.is_floating() && (adds || !truths_in(flat).ones)) truth_.reset();
  }

  bool is_boolean_mask() const { return truth_.has_value(); }

  float at(std::size_t request, std::int64_t row, std::int64_t key) const {
    const Tree::Block& block = tree_.blocks[request];
    const std::int64_t index = block.first + row * block.row_stride + key * tree_.key_stride;
    const Storage& storage = tree_.array.storage;
    const double value = tree_.in_bits ? read_unsigned(bytes_.data() + index / 8, 1) >> (index % 8) & 1U
                                       : storage.read(bytes_.data() + index * storage.bytes);
    return score_term(value, truth_, tree_.array, "as fp32, and packed bits as packed_custom_mask");
  }

 private:
  const Tree& tree_;
  Bytes bytes_;
  std::optional<MaskTrue> truth_;
};

}  // namespace

Tree find_tree(const Array& mask, const Array* offsets, const Lengths& lengths, const Settings& settings) {
  Tree tree{.array = mask.packed(), .in_bits = plain_word(mask.name).starts_with("packed")};
  const Storage& stored = mask.storage;
  if (tree.in_bits && (stored.bytes != 1 || !stored.is_integer()))
    reject("{} must be stored as uint8, not {}", mask.name, stored.name());
  if (stored.kind == Storage::Kind::opaque) tree.array.storage.kind = Storage::Kind::brain_floating;
  if (!stored.is_plain()) throw Error(mask.title() + " is stored as " + stored.name());
  std::optional<TreeKeys> stated = settings.tree_keys;
  if (!stated && is_vllm_bias(mask)) stated = TreeKeys::draft;
  return mask.rank() == 1 ? flat_tree(tree, offsets, lengths, stated) : padded_tree(tree, lengths, stated);
}

std::vector<TensorView> tree_views(const Tree& tree, const Lengths& lengths, const Settings& settings,
                                   bool& causal, std::vector<Bytes>& kept, Notes& notes) {
  const TreeTerms terms(tree, settings);
  const Dtype dtype = terms.is_boolean_mask() ? Dtype::bf16 : Dtype::fp32;
  std::int64_t entries = 0;
  for (std::size_t b = 0; b < lengths.q.size(); ++b)
    entries = saturating_sum(entries, lengths.q[b].len * lengths.kv[b].len);
  const Scratch copy(saturating_product({entries, bytes_of(dtype)}));
  kept.push_back(copy.bytes());

  std::vector<TensorView> views;
  std::byte* target = copy.data();
  bool looks_ahead = false;
  for (std::size_t b = 0; b < lengths.q.size(); ++b) {
    const std::int64_t keys = lengths.kv[b].len;
    const std::int64_t context = keys - lengths.q[b].len;
    const std::int64_t first = tree.keys == TreeKeys::draft ? context : 0;
    views.push_back({target, dtype, keys, 0});
    for (std::int64_t row = 0; row < lengths.q[b].len; ++row) {
      for (std::int64_t key = 0; key < keys; ++key, target += bytes_of(dtype)) {
        const float term = key < first ? 0 : terms.at(b, row, key - first);
        store(dtype, term, target);
        looks_ahead = looks_ahead || (key > context + row && term > kMaskedScore);
      }
    }
  }

  const std::string& name = tree.array.name;
  if (tree.keys == TreeKeys::draft)
    notes.push_back(
        name + " covers only the draft's own keys, so every row also sees all earlier keys (--tree-keys)");
  if (is_vllm_bias(tree.array)) {
    causal = causal || !settings.causal_stated;
    if (causal && looks_ahead)
      notes.push_back(name + " is added on top of the causal mask, as in vLLM (--no-causal)");
  } else if (causal && looks_ahead) {
    causal = false;
    notes.push_back(name + " lets some rows see later keys, so it replaces the causal mask");
  }
  return views;
}

}  // namespace attnfuzz::recording
