#include "problem/merge/case.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/error.hpp"
#include "support/words.hpp"

namespace attnfuzz::merge {
namespace {

std::vector<Axis> merge_axes(MergeTensor tensor, LseLayout order) {
  if (!is_lse(tensor)) return {Axis::token, Axis::head, Axis::column};
  return order == LseLayout::ht ? std::vector{Axis::head, Axis::token} : std::vector{Axis::token, Axis::head};
}

void check_values(const MergeValues& values) {
  if (!(std::abs(values.lse_level) <= kMergeValue))
    refuse("merge.values.lse_level", "must be from -2^100 to 2^100");
  for (const auto& [field, value] : {std::pair{"merge.values.lse_spread", values.lse_spread},
                                     {"merge.values.lse_gap", values.lse_gap},
                                     {"merge.values.gain", values.gain}}) {
    if (!(value >= 0 && value <= kMergeValue)) refuse(field, "must be from 0 to 2^100");
  }
  if (values.empty.empty()) refuse("merge.values.empty", "must not be an empty list");
  if (values.empty_lse.empty()) refuse("merge.values.empty_lse", "must not be an empty list");
}

void check_layout(const Case& c, MergeTensor tensor) {
  constexpr std::int64_t kSpan = std::int64_t{2} * kMergeElements;
  const std::string field = fmt::format("merge.placement.{}", name_of(tensor));
  if (!c.has(tensor)) refuse(field, "has no meaning without with_lse");
  validate(c.layout(tensor), merge_axes(tensor, LseLayout::th), kSpan, field);
  for (const LseLayout order : every<LseLayout>()) {
    if (geometry_of(c, tensor, order).span > kSpan) refuse(field, "spans more than 2^27 elements");
  }
}

/// This looks at the actual rows, because a small case may not draw every kind that its values allow.
Features features_of_empty_parts(const Case& c) {
  const MergeValues& values = c.values;
  Features possible;
  possible.set(Feature::one_empty, values.empty.has(EmptyParts::a) || values.empty.has(EmptyParts::b));
  possible.set(Feature::both_empty, values.empty.has(EmptyParts::both));
  if (!possible.empty()) possible.set(Feature::plus_infinity, values.empty_lse.has(EmptyLse::plus_infinity));
  Features found;
  for (std::int64_t i = 0; i < std::int64_t{c.tokens} * c.heads && found != possible; ++i) {
    const MergeRow row{i / c.heads, static_cast<int>(i % c.heads)};
    const float a = part_lse(values, 0, row);
    const float b = part_lse(values, 1, row);
    if (!std::isinf(a) && !std::isinf(b)) continue;
    found.set(std::isinf(a) && std::isinf(b) ? Feature::both_empty : Feature::one_empty);
    if (std::max(a, b) == INFINITY) found.set(Feature::plus_infinity);
  }
  found.set(Feature::dirty_empty, !found.empty() && values.empty_output);
  return found;
}

template <class E>
std::string any_of_them(EnumSet<E> set) {
  std::string text;
  for (const E member : set.members()) text.append(text.empty() ? "" : " or ").append(name_of(member));
  return text;
}

void add_merge_values(const MergeValues& values, std::vector<std::string>& words) {
  const MergeValues usual;
  if (values.lse_level != 0) words.push_back(fmt::format("LSEs near {}", values.lse_level));
  if (values.lse_spread != usual.lse_spread) words.push_back(fmt::format("LSE spread {}", values.lse_spread));
  if (values.lse_gap != usual.lse_gap)
    words.push_back(values.lse_gap == 0 ? "equal LSEs" : fmt::format("LSEs up to {} apart", values.lse_gap));
  if (values.pattern != usual.pattern) words.push_back(fmt::format("values {}", name_of(values.pattern)));
  if (values.gain != 1) words.push_back(fmt::format("gain {}", values.gain));
  if (values.empty == usual.empty) return;
  words.push_back(fmt::format("{} empty (LSE {}, output {})", any_of_them(values.empty),
                              any_of_them(values.empty_lse),
                              values.empty_output ? name_of(*values.empty_output) : "zeros"));
}

}  // namespace

Geometry geometry_of(const Case& c, MergeTensor tensor, LseLayout order) {
  PerAxis sizes;
  sizes[Axis::token] = c.tokens;
  sizes[Axis::head] = c.heads;
  sizes[Axis::column] = is_lse(tensor) ? 1 : c.head_dim;
  return lay_out(c.layout(tensor), merge_axes(tensor, order), sizes);
}

void validate(const Case& c) {
  if (!kWideDtypes.has(c.dtype)) refuse("merge.dtype", "must be one of " + kWideDtypes.text());
  if (c.fp32_partials && c.dtype == Dtype::fp32) refuse("merge.fp32_partials", "needs a 16-bit dtype");
  check_range("merge", ".heads", c.heads, 1, kMergeRows);
  check_range("merge", ".head_dim", c.head_dim, 1, limits::kHeadSize);
  check_range("merge", ".tokens", c.tokens, 0, std::min(kMergeRows, kMergeElements / c.head_dim) / c.heads);
  check_values(c.values);
  if (c.launch == Launch::graph) refuse("merge.placement.launch", "must be default_stream or stream");
  for (const MergeTensor tensor : every<MergeTensor>()) {
    if (c.layout(tensor) != Layout{}) check_layout(c, tensor);
  }
}

std::vector<CallSizes> sizes_of(const Case& c) {
  return {{.items = c.tokens,
           .dtype = c.dtype,
           .v_size = c.head_dim,
           .quantities = {{Quantity::q_heads, c.heads}, {Quantity::head_dim, c.head_dim}},
           .lengths = {{c.tokens}}}};
}

Features features_used(const Case& c) {
  Features used = features_of_empty_parts(c) | Features{Feature::merge};
  used.set(Feature::fp32_partials, c.fp32_partials);
  used.set(Feature::lse, c.with_lse);
  used.set(Feature::empty_batch, c.tokens == 0);
  used.set(Feature::strides, c.layouts != Case{}.layouts);
  used.set(Feature::stream, c.launch == Launch::stream);
  return used;
}

std::int64_t work_of(const Case& c) {
  // Kernels launch a block for each row, and in an emulator that costs more than the row's columns do.
  constexpr std::int64_t kPerRow = 1024;
  return 16 * (kPerRow + c.head_dim) * c.tokens * c.heads;
}

std::vector<std::string> describe(const Case& c) {
  std::vector<std::string> words{"a merge of " + counted(c.tokens, "token"),
                                 fmt::format("{} of {}", counted(c.heads, "head"), c.head_dim),
                                 fmt::format("{}{}", name_of(c.dtype), c.fp32_partials ? " from fp32" : "")};
  if (c.with_lse) words.emplace_back("with LSE");
  add_merge_values(c.values, words);
  EnumSet<MergeTensor> strided;
  for (const MergeTensor tensor : every<MergeTensor>()) strided.set(tensor, c.layout(tensor) != Layout{});
  if (!strided.empty()) words.push_back("strided " + strided.text());
  if (c.guard == Guard::before) words.emplace_back("guard before");
  if (c.launch == Launch::stream) words.emplace_back("own stream");
  return {fmt::format("{}", fmt::join(words, ", "))};
}

}  // namespace attnfuzz::merge
