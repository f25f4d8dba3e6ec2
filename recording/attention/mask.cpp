#include "recording/attention/mask.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "oracle/attention/geometry.hpp"
#include "recording/io/metadata.hpp"
#include "recording/walk.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

bool is_boolean(const Array& mask) {
  return !mask.storage.is_floating() && mask.storage.kind != Storage::Kind::opaque;
}

struct Truths {
  bool ones = false;
  bool zeros = false;
};

/// Both are false if the mask has any other number.
Truths truths_in(const Grid& mask) {
  Truths found;
  Places entries;
  for (std::int64_t b = 0; b < mask.outer.size; ++b) entries.push_back({.len = mask.token.size, .outer = b});
  walk(mask, entries, [&](const std::byte* element) {
    const double value = mask.array.storage.read(element);
    const bool is_truth = value == 0 || value == 1;
    found = is_truth ? Truths{found.ones || value == 1, found.zeros || value == 0} : Truths{};
    return is_truth;
  });
  return found;
}

/// What true or 1 does in a mask. It is unset for one that is added to the scores.
std::optional<MaskTrue> truth_of(const Grid& grid, bool is_mask, const Settings& settings, Notes& notes) {
  const std::string& name = grid.array.name;
  const std::string word = plain_word(name);
  if (!is_boolean(grid.array)) {
    if (!is_mask || settings.mask_true == MaskTrue::adds) return std::nullopt;
    if (settings.mask_true) return settings.mask_true;
    // PyTorch says that it adds a floating attn_mask, whatever it holds.
    if (const Truths found = truths_in(grid); found.ones && found.zeros && word != "attn_mask") {
      throw Error(name +
                  " is floating, but has only ones and zeros; give --mask-true keeps if a one keeps a key, "
                  "--mask-true hides if it hides one, or --mask-true adds if it is added to the score");
    }
    notes.push_back(name + " is added to the scores");
    return std::nullopt;
  }
  if (settings.mask_true == MaskTrue::adds)
    throw Error(
        fmt::format("{} is of {}, but only a floating mask can be added", name, grid.array.storage.name()));
  if (settings.mask_true) return settings.mask_true;
  if (word == "key_padding_mask") {
    throw Error(name +
                " hides the keys marked true in PyTorch, but keeps them in FlashAttention; give "
                "--mask-true hides or --mask-true keeps");
  }
  // Ascend's libraries spell it so, and mark what is hidden.
  const MaskTrue truth = word == "atten_mask" ? MaskTrue::hides : MaskTrue::keeps;
  notes.push_back(fmt::format("true in {} {} a key (--mask-true)", name, name_of(truth)));
  return truth;
}

/// One mask, as a term of the score.
class Term {
 public:
  Term(const Grid& grid, std::optional<MaskTrue> truth)
      : grid_(grid), bytes_(grid.array.bytes()), truth_(truth) {}

  bool chooses() const { return truth_.has_value(); }

  float at(std::int64_t outer, std::int64_t head, std::int64_t row, std::int64_t key) const {
    const std::int64_t element = outer * grid_.outer.stride + head * grid_.head.stride +
                                 row * grid_.token.stride + key * grid_.column.stride;
    const double value = grid_.array.storage.read(bytes_.data() + element * grid_.array.storage.bytes);
    if (!truth_)
      return std::abs(value) > largest_finite(Dtype::fp32) ? std::copysign(INFINITY, value) : value;
    if (value != 0 && value != 1) {
      throw Error(fmt::format("{} has {}, so it is no boolean mask; save an additive one in a floating type",
                              grid_.array.name, value));
    }
    return (value == 1) == (truth_ == MaskTrue::keeps) ? 0 : -INFINITY;
  }

 private:
  const Grid& grid_;
  Bytes bytes_;
  std::optional<MaskTrue> truth_;
};

/// The least sizes to which all the masks broadcast, laid out end to end.
Axes joint_axes(const std::vector<Grid>& masks) {
  Axes joint;
  std::int64_t stride = 1;
  for (const auto axis : {&Axes::column, &Axes::token, &Axes::head, &Axes::outer}) {
    for (const Grid& mask : masks) {
      const std::int64_t size = (mask.*axis).size;
      if (size != 1)
        joint.*axis = {(joint.*axis).size == 1 ? size : std::min(size, (joint.*axis).size), stride};
    }
    stride = saturating_product({stride, (joint.*axis).size});
  }
  return joint;
}

Bytes summed(const std::vector<Term>& terms, const Axes& axes, Dtype dtype) {
  const Scratch sum(saturating_product(
      {axes.outer.size, axes.head.size, axes.token.size, axes.column.size, bytes_of(dtype)}));
  std::byte* target = sum.data();
  for (std::int64_t outer = 0; outer < axes.outer.size; ++outer) {
    for (std::int64_t head = 0; head < axes.head.size; ++head) {
      for (std::int64_t row = 0; row < axes.token.size; ++row) {
        for (std::int64_t key = 0; key < axes.column.size; ++key, target += bytes_of(dtype)) {
          float value = 0;
          for (const Term& term : terms) value += term.at(outer, head, row, key);
          store(dtype, value, target);
        }
      }
    }
  }
  return sum.bytes();
}

}  // namespace

Grid mask_grid(const Array& mask, const Arrangement& call) {
  if (!mask.storage.is_plain()) throw Error(mask.title() + " is of " + mask.storage.name());
  const std::int64_t batch = std::ssize(call.lengths.q);
  std::int64_t keys = call.paged ? 0 : call.k.token.size;
  for (const Place& place : call.lengths.kv) keys = std::max(keys, place.len);
  const auto holds = [](const Extent& extent, std::int64_t size, bool or_more = false) {
    return extent.size == 1 || extent.size == size || (or_more && extent.size > size);
  };
  // Hugging Face's models cut a longer mask down to the keys that there are, but PyTorch refuses one.
  const bool may_be_longer = plain_word(mask.name) != "attn_mask" || call.paged || call.k.layout == "thd";
  const auto fits = [&](const Grid& grid) {
    return holds(grid.outer, batch) && holds(grid.head, call.q.head.size) &&
           holds(grid.token, call.q.token.size) && holds(grid.column, keys, may_be_longer);
  };
  std::vector<std::string> layouts;
  if (mask.rank() >= 1 && mask.rank() <= 4) layouts.push_back(std::string("bhsd").substr(4 - mask.rank()));
  if (mask.rank() == 3) {
    layouts.emplace_back("bsd");
    // PyTorch broadcasts an attn_mask from its last axis, but models give one mask for each request.
    if (batch > 1 && plain_word(mask.name) != "attn_mask" && mask.shape[0] == batch &&
        batch == call.q.head.size) {
      throw Error(mask.title() +
                  " can have an entry for each request or for each head; give it four axes, as [batch, 1, "
                  "rows, keys] or [1, heads, rows, keys]");
    }
  }
  if (mask.rank() == 2) {
    const bool pads = is_among(plain_word(mask.name), "attention_mask key_padding_mask");
    layouts.insert(pads ? layouts.begin() : layouts.end(), "bd");
  }
  for (const std::string& layout : layouts) {
    if (Grid grid = grid_of(mask, layout); fits(grid)) return grid;
  }
  if (mask.rank() == 4 && !call.q.is_dense()) {
    Grid grid = grid_of(mask, "bhsd");
    grid.by_request = true;
    if (holds(grid.outer, batch) && holds(grid.head, call.q.head.size) &&
        holds(grid.token, longest_of(call.lengths.q), true) &&
        holds(grid.column, longest_of(call.lengths.kv), true))
      return grid;
  }
  throw Error(fmt::format(
      "{} does not broadcast to [batch, heads, rows, keys], which is {}{}", mask.title(),
      shape_text({batch, call.q.head.size, call.q.token.size, keys}),
      call.q.is_dense()
          ? ""
          : "; if it has rows by keys for each request, give --tensor tree_mask=" + excerpt(mask.name)));
}

bool may_choose_keys(const Arrangement& call) {
  return !call.masks.empty() && !is_boolean(call.masks.front().array) && truths_in(call.masks.front()).ones;
}

std::vector<TensorView> bias_views(const Arrangement& call, const Settings& settings,
                                   std::vector<Bytes>& kept, Notes& notes) {
  std::vector<TensorView> views(call.lengths.q.size());
  if (call.masks.empty()) return views;
  // Where Q is saved as raw words, so is an additive mask.
  const auto is_words = [](const Storage& storage) { return storage.bytes == 2 && storage.is_integer(); };
  std::vector<Grid> masks = call.masks;
  std::vector<Term> terms;
  terms.reserve(masks.size());
  for (Grid& mask : masks) {
    if (Storage& stored = mask.array.storage; is_words(stored) && is_words(call.q.array.storage))
      stored.kind = Storage::of(settings.dtype == Dtype::fp16 ? Dtype::fp16 : Dtype::bf16).kind;
    if (mask.by_request != masks.front().by_request)
      throw Error("one of the mask and the bias has rows for each request, and the other for all end to end");
    terms.emplace_back(mask, truth_of(mask, call.first_is_mask && terms.empty(), settings, notes));
    if (mask.array.rank() == 2 || mask.array.rank() == 3) {
      const char* axes = mask.layout == "sd"    ? "rows, keys"
                         : mask.layout == "bd"  ? "batch, keys"
                         : mask.layout == "hsd" ? "heads, rows, keys"
                                                : "batch, rows, keys";
      notes.push_back(fmt::format("{} is read as [{}]; with four axes it would leave no doubt",
                                  mask.array.title(), axes));
    }
  }
  Axes axes = call.masks.front();
  std::optional<Dtype> dtype;
  for (const Dtype type : kWideDtypes.members()) {
    if (terms.size() == 1 && !terms.front().chooses() && masks.front().array.storage == Storage::of(type))
      dtype = type;
  }
  if (dtype) {
    kept.push_back(call.masks.front().array.bytes());
  } else {
    axes = joint_axes(call.masks);
    dtype = std::ranges::all_of(terms, &Term::chooses) ? Dtype::bf16 : Dtype::fp32;
    kept.push_back(summed(terms, axes, *dtype));
  }
  for (std::size_t b = 0; b < views.size(); ++b) {
    if (call.lengths.q[b].len == 0 || call.lengths.kv[b].len == 0) continue;
    std::int64_t first = static_cast<std::int64_t>(b) * axes.outer.stride;
    if (!masks.front().by_request)
      first += call.lengths.q[b].start * axes.token.stride + call.lengths.kv[b].start * axes.column.stride;
    views[b] = {kept.back().data() + first * bytes_of(*dtype), *dtype, axes.token.stride, axes.head.stride,
                axes.column.stride};
  }
  return views;
}

int heads_masked_out(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row) {
  const oracle::KeyRange keys = oracle::visible(semantics.options, request, row);
  if (request.bias.data == nullptr || keys.size() <= 0) return 0;
  const int distinct = request.bias.head_stride == 0 ? 1 : semantics.heads.q;
  int count = 0;
  for (int head = 0; head < distinct; ++head) {
    std::int64_t key = keys.begin;
    while (key < keys.end && request.bias.at(row, head, key) <= kHidden) ++key;
    if (key == keys.end) ++count;
  }
  return count * (semantics.heads.q / distinct);
}

bool is_padding(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row) {
  const std::int64_t own = oracle::position(semantics.options, request, row);
  return request.bias.data != nullptr && own >= 0 && own < request.kv_len &&
         request.bias.at(row, 0, own) <= kHidden;
}

}  // namespace attnfuzz::recording
