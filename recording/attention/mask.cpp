#include "recording/attention/mask.hpp"

#include <algorithm>
#include <cmath>

#include "oracle/attention/geometry.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

bool is_boolean(const Array& mask) {
  return !mask.storage.is_floating() && mask.storage.kind != Storage::Kind::opaque;
}

/// Decides what true or 1 does in a mask. Returns nothing for a mask that is added to the scores.
std::optional<MaskTrue> truth_of(const Grid& grid, bool is_mask, const Settings& settings, Notes& notes) {
  const std::string& name = grid.array.name;
  const std::string word = plain_word(name);
  if (!is_boolean(grid.array)) {
    if (!is_mask || settings.mask_true == MaskTrue::adds) return std::nullopt;
    if (settings.mask_true) return settings.mask_true;
    // PyTorch always adds a floating-point attn_mask, whatever its values.
    if (const Truths found = truths_in(grid); found.ones && found.zeros && word != "attn_mask") {
      throw Error(name +
                  " is floating-point, but has only ones and zeros; give --mask-true keeps if a one keeps a "
                  "key, --mask-true hides if it hides one, or --mask-true adds if it is added to the score");
    }
    notes.push_back(name + " is added to the scores");
    return std::nullopt;
  }
  if (settings.mask_true == MaskTrue::adds)
    reject("{} is stored as {}, but only a floating-point mask can be added", name,
           grid.array.storage.name());
  if (settings.mask_true) return settings.mask_true;
  if (word == "key_padding_mask") {
    throw Error(name +
                " hides the keys marked true in PyTorch, but keeps them in FlashAttention; give --mask-true "
                "hides or --mask-true keeps");
  }
  // Ascend's libraries use the name atten_mask, and in it true hides a key.
  const MaskTrue truth = word == "atten_mask" ? MaskTrue::hides : MaskTrue::keeps;
  add_note(notes, "true in {} {} a key (--mask-true)", name, name_of(truth));
  return truth;
}

/// Reads one mask as a term that is added to the scores.
struct Term {
  const Grid& grid;
  std::optional<MaskTrue> truth;
  Bytes bytes = grid.array.bytes();

  float at(std::int64_t outer, std::int64_t head, std::int64_t row, std::int64_t key) const {
    const std::int64_t element = outer * grid.outer.stride + head * grid.head.stride +
                                 row * grid.token.stride + key * grid.column.stride;
    const double value = grid.array.storage.read(bytes.data() + element * grid.array.storage.bytes);
    return score_term(value, truth, grid.array, "in a floating-point type");
  }
};

/// Returns the smallest shape to which all the masks broadcast, with contiguous strides.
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

Places entries_of_mask(const Grid& mask) {
  Places entries;
  for (std::int64_t b = 0; b < mask.outer.size; ++b) entries.push_back({.len = mask.token.size, .outer = b});
  return entries;
}

Truths truths_in(const Grid& mask) {
  Truths found;
  const bool only_truths = walk(mask, entries_of_mask(mask), [&](const std::byte* element) {
    const double value = mask.array.storage.read(element);
    (value == 1 ? found.ones : found.zeros) = true;
    return value == 0 || value == 1;
  });
  return only_truths ? found : Truths{};
}

float score_term(double entry, std::optional<MaskTrue> truth, const Array& mask, const char* advice) {
  if (!truth) return to_fp32(entry);
  if (entry != 0 && entry != 1)
    reject("{} has {}, so it is not a boolean mask; save an additive mask {}", mask.name, entry, advice);
  return (entry == 1) == (truth == MaskTrue::keeps) ? 0 : -INFINITY;
}

Grid mask_grid(const Array& mask, const Arrangement& call) {
  if (!mask.storage.is_plain()) throw Error(mask.title() + " is stored as " + mask.storage.name());
  const std::int64_t batch = std::ssize(call.lengths.q);
  const std::int64_t keys = std::max(call.paged ? 0 : call.k.token.size, longest_of(call.lengths.kv));
  const auto holds = [](const Extent& extent, std::int64_t size, bool or_more = false) {
    return extent.size == 1 || extent.size == size || (or_more && extent.size > size);
  };
  // Hugging Face's models trim a mask that is longer than the keys, but PyTorch refuses such a mask.
  const bool may_be_longer = plain_word(mask.name) != "attn_mask" || call.paged || call.k.layout == "thd";
  const auto fits = [&](const Grid& grid) {
    return holds(grid.outer, batch) && holds(grid.head, call.q.head.size) &&
           holds(grid.token, call.q.token.size) && holds(grid.column, keys, may_be_longer);
  };
  std::vector<std::string> layouts;
  if (mask.rank() >= 1 && mask.rank() <= 4) layouts.push_back(std::string("bhsd").substr(4 - mask.rank()));
  if (mask.rank() == 3) {
    layouts.emplace_back("bsd");
    // With three axes, PyTorch takes the first for the heads, but models use it for the requests.
    if (batch > 1 && plain_word(mask.name) != "attn_mask" && mask.shape[0] == batch &&
        batch == call.q.head.size) {
      throw Error(mask.title() +
                  " can have an entry for each request or for each head; give it four axes, as [batch, 1, "
                  "rows, keys] or [1, heads, rows, keys]");
    }
  }
  if (mask.rank() == 2) {
    const bool pads = is_spelled(mask.name, "attention_mask key_padding_mask");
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
  reject("{} does not broadcast to [batch, heads, rows, keys], which is {}{}", mask.title(),
         shape_text({batch, call.q.head.size, call.q.token.size, keys}),
         call.q.is_dense() ? ""
                           : "; if it holds a [rows, keys] block for each request, give --tensor tree_mask=" +
                                 excerpt(mask.name));
}

bool may_choose_keys(const Arrangement& call) {
  return !call.masks.empty() && !is_boolean(call.masks.front().array) && truths_in(call.masks.front()).ones;
}

std::vector<TensorView> bias_views(const Arrangement& call, const Settings& settings,
                                   std::vector<Bytes>& kept, Notes& notes) {
  std::vector<TensorView> views(call.lengths.q.size());
  if (call.masks.empty()) return views;
  // If Q is saved as raw 16-bit words, a mask of 16-bit integers is an additive mask saved the same way.
  const auto is_words = [](const Storage& storage) { return storage.bytes == 2 && storage.is_integer(); };
  std::vector<Grid> masks = call.masks;
  std::vector<Term> terms;
  terms.reserve(masks.size());
  for (Grid& mask : masks) {
    if (Storage& stored = mask.array.storage; is_words(stored) && is_words(call.q.array.storage))
      stored.kind = Storage::of(settings.dtype == Dtype::fp16 ? Dtype::fp16 : Dtype::bf16).kind;
    if (mask.by_request != masks.front().by_request)
      throw Error(
          "the mask and the bias are indexed differently: one within each request, and the other across all "
          "requests");
    terms.push_back({mask, truth_of(mask, call.first_is_mask && terms.empty(), settings, notes)});
    if (mask.array.rank() == 2 || mask.array.rank() == 3) {
      const char* axes = mask.layout == "sd"    ? "rows, keys"
                         : mask.layout == "bd"  ? "batch, keys"
                         : mask.layout == "hsd" ? "heads, rows, keys"
                                                : "batch, rows, keys";
      add_note(notes, "{} is read as [{}]; save it with four axes to remove the ambiguity",
               mask.array.title(), axes);
    }
  }
  Axes axes = call.masks.front();
  const Storage& first_storage = masks.front().array.storage;
  std::optional<Dtype> dtype = first_storage.dtype_among(kWideDtypes);
  // A single additive mask is used in place.
  if (dtype && !first_storage.big_endian && terms.size() == 1 && !terms.front().truth) {
    kept.push_back(call.masks.front().array.bytes());
  } else {
    axes = joint_axes(call.masks);
    dtype = std::ranges::all_of(terms, [](const Term& term) { return term.truth.has_value(); }) ? Dtype::bf16
                                                                                                : Dtype::fp32;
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
    while (key < keys.end && request.bias.at(row, head, key) <= kMaskedScore) ++key;
    if (key == keys.end) ++count;
  }
  return count * (semantics.heads.q / distinct);
}

bool is_padding(const Semantics& semantics, const oracle::RequestInputs& request, std::int64_t row) {
  const std::int64_t own = oracle::position(semantics.options, request, row);
  return request.bias.data != nullptr && own >= 0 && own < request.kv_len &&
         request.bias.at(row, 0, own) <= kMaskedScore;
}

}  // namespace attnfuzz::recording
