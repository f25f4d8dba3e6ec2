#include <fmt/format.h>

#include "problem/merge/case.hpp"
#include "support/members.hpp"

namespace attnfuzz::merge {
namespace {

Violation layout_violation(const Contract& contract, const Case& c, MergeTensor tensor) {
  // The default dense layout is allowed for every claimed head size, even if its rows are unaligned.
  if (c.layout(tensor) == Layout{}) return std::nullopt;
  const Geometry geometry = geometry_of(c, tensor, contract.lse_layout);
  const int element = bytes_of(c.dtype_of(tensor));
  if (!is_lse(tensor)) return stride_violation(contract, name_of(tensor), geometry, element);
  if (!contract.strided_lse) return "\"strided_lse\" is false";
  if (geometry.offset * element % contract.index_alignment == 0) return std::nullopt;
  return fmt::format("\"index_alignment\" is {} bytes, and {} is not aligned to that",
                     contract.index_alignment, name_of(tensor));
}

}  // namespace

void members(Members& m, Contract& contract) {
  Features claimed = contract.features - kExpected;
  Features without = kExpected - contract.features;
  m.required("features", claimed);
  m("without", without);
  m("always", contract.always);
  m.stated("dtypes", contract.dtypes);
  sizes_member(m, "head_dims", contract.head_dims, limits::kHeadSize);
  m.number("max_tokens", contract.max_tokens, kMergeRows, 1, kMergeRows);
  m.number("max_heads", contract.max_heads, kMergeRows, 1, kMergeRows);
  shared_members(m, contract);
  m("lse_layout", contract.lse_layout);
  if (m.source() == nullptr) return;

  const Field& root = *m.source();
  if (contract.dtypes.empty() || !kWideDtypes.has_all(contract.dtypes))
    root.at("dtypes").refuse("must list some of " + kWideDtypes.text());
  if (!Features{Feature::lse}.has_all(contract.always)) root.at("always").refuse("can only have lse");
  claimed = claimed | contract.always;
  if (!(claimed & without).empty())
    root.at("without").refuse("contradicts \"features\" on " + (claimed & without).text());
  contract.features = (kExpected | claimed) - without;
  if (const Features idle = claimed & Features{Feature::plus_infinity, Feature::dirty_empty};
      !idle.empty() && without.has_all({Feature::one_empty, Feature::both_empty}))
    root.at("features").refuse("has " + idle.text() + ", but no part is ever empty");
  if (contract.has(Feature::fp32_partials) && contract.dtypes == EnumSet{Dtype::fp32})
    root.at("features").refuse(R"(has fp32_partials, so "dtypes" must have a 16-bit type)");
}

Violation violation(const Contract& contract, const Case& c) {
  const Features used = features_used(c);
  if (Violation found = feature_violation(contract, kExpected, used, used - contract.features)) return found;
  if (!contract.dtypes.has(c.dtype)) return fmt::format("\"dtypes\" lacks {}", name_of(c.dtype));
  if (!contract.head_dims.has(c.head_dim)) return fmt::format("\"head_dims\" lacks {}", c.head_dim);
  if (c.tokens > contract.max_tokens)
    return fmt::format("\"max_tokens\" is {}, and the case has {}", contract.max_tokens, c.tokens);
  if (c.heads > contract.max_heads)
    return fmt::format("\"max_heads\" is {}, and the case has {}", contract.max_heads, c.heads);
  for (const MergeTensor tensor : every<MergeTensor>()) {
    if (Violation found = layout_violation(contract, c, tensor)) return found;
  }
  return std::nullopt;
}

Exclusions exclusions_of(const Contract& stated, const Contract& found) {
  Exclusions excluded;
  exclude_types_and_sizes(stated, found, excluded);
  excluded.add_limit("max_tokens", found.max_tokens, kMergeRows);
  excluded.add_limit("max_heads", found.max_heads, kMergeRows);
  excluded.unclaimed.features = kMergeFeatures - kExpected - found.features;
  excluded.add_basic_limits(found, kExpected);
  return excluded;
}

}  // namespace attnfuzz::merge
