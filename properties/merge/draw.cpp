#include "properties/merge/draw.hpp"

#include <algorithm>

#include "support/saturating.hpp"

namespace attnfuzz::merge {
namespace {

/// These lie near where e^x and 2^x overflow fp32 and fp64, and past the finite stand-ins for -inf.
constexpr std::array kLseLevels{12.0F, 30.0F, 88.0F, 100.0F, 140.0F, 1200.0F, 2e4F, 7e4F, 2e5F};
constexpr std::array kLseGaps{4.0F, 0.0F, 0x1p-10F, 1.0F, 20.0F, 120.0F, 1e3F, 1e5F, 1e30F};

constexpr int kPastAGrid = 65'537;
constexpr int kPastABlock = 1'025;

/// Draws a count that is often small, or next to a power of two.
int draw_merge_count(Choices& choices, int most) {
  if (!choices.one_in(3)) return choices.between(1, std::min(most, choices.one_in(2) ? 40 : 8));
  const int edge = 4 << choices.between(0, 8);
  const int count = edge + choices.between(-1, 1);
  return count <= most ? count : choices.between(1, most);
}

int draw_merge_head_dim(Choices& choices, const Sizes& sizes) {
  if (!sizes.listed.empty()) return choices.pick(sizes.listed);
  if (choices.one_in(3)) return sizes.nearest(choices.between(1, sizes.max));
  const int usual = choices.pick({64, 128, 8, 16, 32, 48, 72, 80, 96, 192, 256, 512, 576});
  return sizes.nearest(usual + sizes.multiple_of * choices.pick({0, 0, 1, -1}));
}

void draw_merge_sizes(Choices& choices, const Contract& contract, Size largest, Case& c) {
  c.head_dim = draw_merge_head_dim(choices, contract.head_dims);
  const bool medium = largest >= Size::medium && choices.one_in(16);
  const int elements = largest == Size::tiny ? 1 << 10 : medium ? 1 << 18 : 1 << 13;
  const int rows = std::max(elements / std::max(c.head_dim, 128), 4);
  c.heads = draw_merge_count(choices, std::min(contract.max_heads, medium ? rows / 8 + 1 : rows / 2));
  const int tokens = std::min(contract.max_tokens, std::max(rows / c.heads, 1));
  c.tokens = medium && choices.one_in(2) ? choices.between(1, tokens) : draw_merge_count(choices, tokens);
  if (contract.has(Feature::empty_batch) && choices.one_in(40)) c.tokens = 0;
}

/// Returns either one member of `all`, or the whole set.
template <class E>
EnumSet<E> draw_one_or_all(Choices& choices, EnumSet<E> all) {
  return choices.one_in(2) ? all : EnumSet{choices.pick(all.members())};
}

EnumSet<EmptyParts> empty_parts_in(const Contract& contract) {
  EnumSet<EmptyParts> kinds;
  kinds.set(EmptyParts::a, contract.has(Feature::one_empty));
  kinds.set(EmptyParts::b, contract.has(Feature::one_empty));
  kinds.set(EmptyParts::both, contract.has(Feature::both_empty));
  return kinds;
}

/// With this gain, the sum of the two parts overflows fp16.
constexpr float kLargeGain = 0x1.8p15F;

void draw_merge_values(Choices& choices, const Contract& contract, MergeValues& values) {
  values.seed = static_cast<std::uint32_t>(choices.below(1U << 16U));
  if (choices.one_in(2)) {
    values.lse_level = choices.pick(kLseLevels);
    if (choices.one_in(2)) values.lse_level = -values.lse_level;
  }
  values.lse_spread = choices.pick({4.0F, 4.0F, 0.0F, 0.25F, 30.0F, 200.0F});
  if (choices.one_in(2)) values.lse_gap = choices.pick(kLseGaps);
  values.pattern =
      choices.pick({PartPattern::uniform, PartPattern::uniform, PartPattern::weights, PartPattern::opposite});
  if (choices.one_in(5)) values.gain = choices.pick({kLargeGain, 0x1p-16F});

  const EnumSet<EmptyParts> kinds = empty_parts_in(contract);
  if (kinds.empty() || !choices.one_in(2)) return;
  values.empty = draw_one_or_all(choices, kinds);
  values.empty.set(EmptyParts::neither, !choices.one_in(4));
  if (contract.has(Feature::plus_infinity))
    values.empty_lse = draw_one_or_all(choices, EnumSet{EmptyLse::minus_infinity, EmptyLse::plus_infinity});
  if (contract.has(Feature::dirty_empty) && choices.one_in(2))
    values.empty_output = choices.pick({Filler::nan, Filler::loud, Filler::infinity, Filler::huge});
}

/// The fewest elements that keep an address aligned.
int aligned_step(const Contract& contract, const Case& c, MergeTensor tensor) {
  return std::max(
      (is_lse(tensor) ? contract.index_alignment : contract.alignment) / bytes_of(c.dtype_of(tensor)), 1);
}

/// Gives the tensor's rows the least padding that aligns them, and then `steps` more.
void pad_merge_rows(const Contract& contract, MergeTensor tensor, int steps, Case& c) {
  Layout& layout = c.layout(tensor);
  const std::int64_t step = aligned_step(contract, c, tensor);
  const std::int64_t row = c.head_dim * (1 + layout.pad[Axis::column]);
  layout.pad[layout.order.empty() ? Axis::head : layout.order[1]] = round_up(row, step) - row + steps * step;
}

void draw_merge_layout(Choices& choices, const Contract& contract, MergeTensor tensor, Case& c) {
  Layout& layout = c.layout(tensor);
  const std::int64_t step = aligned_step(contract, c, tensor);
  layout.offset = step * choices.pick({0, 0, 1, 3});
  if (is_lse(tensor)) {
    if (choices.one_in(2)) {
      layout.order = contract.lse_layout == LseLayout::ht ? std::vector{Axis::token, Axis::head}
                                                          : std::vector{Axis::head, Axis::token};
    }
    layout.pad[Axis::token] = choices.pick({0, 1, 5});
    layout.pad[Axis::head] = choices.pick({0, 1, 5});
    return;
  }
  if (choices.one_in(3)) layout.order = {Axis::head, Axis::token, Axis::column};
  if (contract.strided_columns && choices.one_in(4)) layout.pad[Axis::column] = choices.between(1, 2);
  pad_merge_rows(contract, tensor, choices.pick({0, 1, 3}), c);
  layout.pad[layout.order.empty() ? Axis::token : Axis::head] = step * choices.pick({0, 1, 5});
}

Case plain_merge(const Contract& contract) {
  Case c;
  c.dtype = contract.dtypes.has(Dtype::bf16) ? Dtype::bf16 : contract.dtypes.members().front();
  c.tokens = std::min(13, contract.max_tokens);
  c.heads = std::min(3, contract.max_heads);
  c.head_dim = contract.head_dims.nearest(64);
  c.with_lse = contract.always.has(Feature::lse);
  return c;
}

Case merge_with(const Contract& contract, Feature feature) {
  Case c = plain_merge(contract);
  MergeValues& values = c.values;
  const auto with_empty_parts = [&](EnumSet<EmptyParts> kinds) {
    // With very few rows, a random mix might have no empty part, so then every row gets one.
    values.empty = kinds;
    values.empty.set(EmptyParts::neither, c.tokens * c.heads >= 32);
    c.with_lse = contract.has(Feature::lse);
  };
  const EnumSet<EmptyParts> one{EmptyParts::a, EmptyParts::b};
  const EnumSet<EmptyParts> mildest = contract.has(Feature::one_empty) ? one : EnumSet{EmptyParts::both};
  switch (feature) {
    case Feature::lse: c.with_lse = true; break;
    case Feature::empty_batch: c.tokens = 0; break;
    case Feature::stream: c.launch = Launch::stream; break;
    case Feature::fp32_partials: c.fp32_partials = true; break;
    case Feature::one_empty: with_empty_parts(one); break;
    case Feature::both_empty: with_empty_parts({EmptyParts::both}); break;
    case Feature::plus_infinity:
      with_empty_parts(mildest);
      values.empty_lse = {EmptyLse::plus_infinity};
      break;
    case Feature::dirty_empty:
      with_empty_parts(mildest);
      values.empty_output = Filler::nan;
      break;
    case Feature::strides:
      for (const MergeTensor tensor : {MergeTensor::a, MergeTensor::b, MergeTensor::out})
        pad_merge_rows(contract, tensor, 1 + static_cast<int>(tensor), c);
      break;
    default: break;
  }
  return c;
}

}  // namespace

Case draw_merge(Choices& choices, const Contract& contract, Size largest) {
  Case c;
  c.dtype = choices.pick(contract.dtypes.members());
  c.fp32_partials = contract.has(Feature::fp32_partials) && c.dtype != Dtype::fp32 && choices.one_in(3);
  c.with_lse = contract.always.has(Feature::lse) || (contract.has(Feature::lse) && choices.one_in(2));
  draw_merge_sizes(choices, contract, largest, c);
  draw_merge_values(choices, contract, c.values);
  if (contract.has(Feature::strides) && choices.one_in(2)) {
    for (const MergeTensor tensor : every<MergeTensor>()) {
      if (c.has(tensor) && (!is_lse(tensor) || contract.strided_lse) && choices.one_in(2))
        draw_merge_layout(choices, contract, tensor, c);
    }
  }
  if (choices.one_in(4)) c.guard = Guard::before;
  if (contract.has(Feature::stream) && choices.one_in(4)) c.launch = Launch::stream;
  return c;
}

std::vector<DirectedCase> directed_cases(const Contract& contract) {
  std::vector<Case> cases{plain_merge(contract)};
  for (const Feature feature : (contract.features - Features{Feature::merge}).members())
    cases.push_back(merge_with(contract, feature));
  Case usual = plain_merge(contract);
  usual.with_lse = contract.has(Feature::lse);
  const auto add = [&]() -> Case& { return cases.emplace_back(usual); };
  for (const Dtype dtype : contract.dtypes.members()) {
    Case& c = add();
    c.dtype = dtype;
    c.values.gain = kLargeGain;
  }
  for (const float level : {200.0F, -200.0F, 7e4F, -7e4F}) add().values.lse_level = level;
  for (const float gap : {0.0F, 300.0F}) add().values.lse_gap = gap;
  usual.head_dim = contract.head_dims.nearest(1);
  for (const auto& [tokens, heads] : {std::pair{2, kPastABlock}, {kPastAGrid, 1}, {1, kPastAGrid}}) {
    Case& c = add();
    c.heads = std::min({heads, contract.max_heads, kMergeElements / c.head_dim});
    c.tokens = std::min({tokens, contract.max_tokens, kMergeElements / c.head_dim / c.heads});
  }
  std::vector<DirectedCase> directed(cases.size());
  std::ranges::transform(cases, directed.begin(),
                         [](const Case& c) { return DirectedCase{c, features_used(c)}; });
  return directed;
}

}  // namespace attnfuzz::merge
