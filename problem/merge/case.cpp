#include "problem/merge/case.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "problem/attention/describe.hpp"
#include "problem/attention/validate.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

std::vector<Axis> merge_axes(MergeTensor tensor, LseLayout order) {
  if (!is_lse(tensor)) return {Axis::token, Axis::head, Axis::column};
  return order == LseLayout::ht ? std::vector{Axis::head, Axis::token} : std::vector{Axis::token, Axis::head};
}

class MergeValidator {
 public:
  MergeValidator(const MergeCase& c, const std::string& path) : c_(c), path_(path) {}

  void check_sizes() const {
    require(kWideDtypes.has(c_.dtype), "dtype", "must be one of " + kWideDtypes.text());
    require(!c_.fp32_partials || c_.dtype != Dtype::fp32, "fp32_partials", "needs a 16-bit dtype");
    require_within("heads", c_.heads, 1, limits::kMergeRows);
    require_within("head_dim", c_.head_dim, 1, limits::kHeadSize);
    require_within("tokens", c_.tokens, 0,
                   std::min(limits::kMergeRows, limits::kMergeElements / c_.head_dim) / c_.heads);
  }

  void check_values() const {
    const MergeValues& values = c_.values;
    require(std::abs(values.lse_level) <= limits::kMergeValue, "values.lse_level",
            "must be from -2^100 to 2^100");
    for (const auto& [field, value] : {std::pair{"values.lse_spread", values.lse_spread},
                                       {"values.lse_gap", values.lse_gap},
                                       {"values.gain", values.gain}})
      require(value >= 0 && value <= limits::kMergeValue, field, "must be from 0 to 2^100");
    require(!values.empty.empty(), "values.empty", "must not be an empty list");
    require(!values.empty_lse.empty(), "values.empty_lse", "must not be an empty list");
  }

  void check_placement() const {
    require(c_.launch != Launch::graph, "placement.launch", "must be default_stream or stream");
    for (const MergeTensor tensor : every<MergeTensor>()) {
      if (c_.layout(tensor) != Layout{}) check_layout(tensor);
    }
  }

 private:
  void check_layout(MergeTensor tensor) const {
    constexpr std::int64_t kSpan = std::int64_t{2} * limits::kMergeElements;
    const std::string field = fmt::format("placement.{}", name_of(tensor));
    const Layout& layout = c_.layout(tensor);
    const std::vector<Axis> axes = merge_axes(tensor, LseLayout::th);
    require(c_.has(tensor), field, "has no meaning without with_lse");
    require(layout.order.empty() || std::ranges::is_permutation(layout.order, axes), field + ".order",
            is_lse(tensor) ? "must have token and head, once each"
                           : "must have token, head and column, once each");
    require_within(field + ".offset", layout.offset, 0, kSpan);
    for (const Axis axis : every<Axis>()) {
      require_within(fmt::format("{}.pad.{}", field, name_of(axis)), layout.pad[axis], 0,
                     std::ranges::count(axes, axis) * kSpan);
    }
    for (const LseLayout order : every<LseLayout>())
      require(geometry_of(c_, tensor, order).span <= kSpan, field, "spans more than 2^27 elements");
  }

  void require(bool holds, const std::string& field, const std::string& why) const {
    if (!holds) throw Error(fmt::format("{}.{}: {}", path_, field, why));
  }
  void require_within(const std::string& field, std::int64_t value, std::int64_t low,
                      std::int64_t high) const {
    if (value < low || value > high)
      require(false, field, fmt::format("is {}, but must be from {} to {}", value, low, high));
  }

  const MergeCase& c_;
  const std::string& path_;
};

/// A small case need not draw every kind of row that its values allow.
Features features_of_empty_parts(const MergeCase& c) {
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

Geometry geometry_of(const MergeCase& c, MergeTensor tensor, LseLayout order) {
  PerAxis sizes;
  sizes[Axis::token] = c.tokens;
  sizes[Axis::head] = c.heads;
  sizes[Axis::column] = is_lse(tensor) ? 1 : c.head_dim;
  return lay_out(c.layout(tensor), merge_axes(tensor, order), sizes);
}

void validate(const MergeCase& c, const std::string& path) {
  const MergeValidator validator(c, path);
  validator.check_sizes();
  validator.check_values();
  validator.check_placement();
}

Features features_used(const MergeCase& c) {
  Features used = features_of_empty_parts(c) | Features{Feature::merge};
  used.set(Feature::fp32_partials, c.fp32_partials);
  used.set(Feature::lse, c.with_lse);
  used.set(Feature::empty_batch, c.tokens == 0);
  used.set(Feature::strides, c.layouts != MergeCase{}.layouts);
  used.set(Feature::stream, c.launch == Launch::stream);
  return used;
}

std::int64_t work_of(const MergeCase& c) {
  // Kernels give each row a block or a program, which costs an emulator more than its columns do.
  constexpr std::int64_t kPerRow = 1024;
  return 16 * (kPerRow + c.head_dim) * c.tokens * c.heads;
}

std::string describe(const MergeCase& c) {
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
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string describe_merged(const Mismatch& mismatch, bool unwritten) {
  constexpr std::string_view kAttentionsWord = "row";
  return "token" + describe(mismatch, Call{}, unwritten).substr(kAttentionsWord.size());
}

}  // namespace attnfuzz
