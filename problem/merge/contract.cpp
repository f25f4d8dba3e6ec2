#include "problem/merge/contract.hpp"

#include <fmt/core.h>

namespace attnfuzz {
namespace {

std::optional<std::string> merge_layout_violation(const Contract& contract, const MergeCase& c,
                                                  MergeTensor tensor) {
  // A subject that takes a head size takes the dense tensor of that size, whatever its pitch.
  if (c.layout(tensor) == Layout{}) return std::nullopt;
  const Geometry geometry = geometry_of(c, tensor, contract.lse_layout);
  const auto aligned = [&](std::int64_t elements, int bytes) {
    return elements * bytes_of(c.dtype_of(tensor)) % bytes == 0;
  };
  const auto misaligned = [&](const char* key, int bytes) {
    return fmt::format("\"{}\" is {} bytes, and {} is not so aligned", key, bytes, name_of(tensor));
  };
  if (is_lse(tensor)) {
    if (!contract.strided_lse) return "\"strided_lse\" is false";
    if (aligned(geometry.offset, contract.index_alignment)) return std::nullopt;
    return misaligned("index_alignment", contract.index_alignment);
  }
  if (!contract.strided_columns && geometry.strides[Axis::column] > 1) return "\"strided_columns\" is false";
  for (const std::int64_t elements :
       {geometry.offset, geometry.strides[Axis::token], geometry.strides[Axis::head]}) {
    if (!aligned(elements, contract.alignment)) return misaligned("alignment", contract.alignment);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> merge_violation(const Contract& contract, const Case& c) {
  if (!c.merge) return "the subject merges partial results, and the case is no merge";
  if (!contract.has(Feature::merge)) return "the case is a merge, and the subject does not merge";
  const MergeCase& merge = *c.merge;
  const Features used = features_used(merge);
  if (!used.has_all(contract.always)) return "\"always\" has " + (contract.always - used).text();
  const Features missing = used - contract.features;
  if (!(missing - kExpectedOfMerges).empty())
    return "\"features\" lacks " + (missing - kExpectedOfMerges).text();
  if (!missing.empty()) return "\"without\" has " + missing.text();
  if (!contract.dtypes.has(merge.dtype)) return fmt::format("\"dtypes\" lacks {}", name_of(merge.dtype));
  if (!contract.head_dims.has(merge.head_dim)) return fmt::format("\"head_dims\" lacks {}", merge.head_dim);
  if (merge.tokens > contract.max_q_len)
    return fmt::format("\"max_tokens\" is {}, and the case has {}", contract.max_q_len, merge.tokens);
  if (merge.heads > contract.max_heads)
    return fmt::format("\"max_heads\" is {}, and the case has {}", contract.max_heads, merge.heads);
  for (const MergeTensor tensor : every<MergeTensor>()) {
    if (auto found = merge_layout_violation(contract, merge, tensor)) return found;
  }
  return std::nullopt;
}

}  // namespace attnfuzz
