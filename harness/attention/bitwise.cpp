#include "harness/attention/bitwise.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>

namespace attnfuzz::attention {
namespace {

bool same_rows(const Request& a, const Request& b) {
  return a.sequence == b.sequence && a.q_len == b.q_len && a.kv_len == b.kv_len && a.prefix == b.prefix &&
         a.slopes == b.slopes && a.path == b.path;
}

/// Clears the parts of the placement that other variations than `layout` cover.
Placement layout_part(Placement placement) {
  if (placement.paging) placement.paging->pool_pages = 0;
  placement.splits = 0;
  placement.launch = Launch::default_stream;
  return placement;
}

std::optional<std::string> first_difference(const DenseTensor& a, std::int64_t a_token, const DenseTensor& b,
                                            std::int64_t b_token, int rows, int heads) {
  const TensorView from_a = a.from(a_token);
  const TensorView from_b = b.from(b_token);
  const int element = bytes_of(a.dtype());
  for (int row = 0; row < rows; ++row) {
    for (int head = 0; head < heads; ++head) {
      for (int column = 0; column < a.columns(); ++column) {
        if (std::memcmp(from_a.address(row, head, column), from_b.address(row, head, column), element) == 0)
          continue;
        return fmt::format("row {}, head {}, column {}: {}, then {}", row, head, column,
                           from_a.at(row, head, column), from_b.at(row, head, column));
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<EnumSet<Variation>> variations_between(const Call& a, const Call& b) {
  if (a.dtype != b.dtype || a.heads != b.heads || a.options != b.options || a.slopes != b.slopes ||
      a.broadcast_kv != b.broadcast_kv || a.values != b.values || a.mask != b.mask || a.fp8 != b.fp8 ||
      a.v_in_k != b.v_in_k || a.scaled != b.scaled || a.rotary != b.rotary || a.lists != b.lists) {
    return std::nullopt;
  }
  const Placement& pa = a.placement;
  const Placement& pb = b.placement;
  const bool same_batch =
      std::equal(a.requests.begin(), a.requests.end(), b.requests.begin(), b.requests.end(), same_rows);
  // A mask's entries can depend on the longest request.
  if (a.mask && !a.has_tree() && !same_batch) return std::nullopt;
  // The stored values depend on who has quantised them, and on the positions of their rotation.
  if ((a.scaled && a.append != b.append) ||
      (a.rotary && (pa.left_pad != pb.left_pad || (pa.left_pad > 0 && !same_batch))))
    return std::nullopt;
  EnumSet<Variation> found{Variation::repeat};
  // A graph's maximum lengths depend on its other replays, as a batch's depend on its other requests.
  found.set(Variation::batch, !same_batch || (pa.launch == Launch::graph) != (pb.launch == Launch::graph));
  found.set(Variation::layout, layout_part(pa) != layout_part(pb));
  found.set(Variation::splits, pa.splits != pb.splits);
  if (pa.paging && pb.paging && pa.paging->page_size == pb.paging->page_size && same_batch) {
    found.set(Variation::page_order,
              a.requests != b.requests || pa.paging->pool_pages != pb.paging->pool_pages);
  }
  return found;
}

BitComparison compare_bits(const Call& a, const LogicalOutputs& of_a, const Call& b,
                           const LogicalOutputs& of_b) {
  struct Place {
    const Request* request;
    std::int64_t token;
  };
  std::unordered_map<int, Place> in_a;
  std::int64_t token = 0;
  for (const Request& request : a.requests) {
    in_a.try_emplace(request.sequence, Place{&request, token});
    token += request.q_len;
  }
  BitComparison result;
  token = 0;
  for (const Request& request : b.requests) {
    const std::int64_t b_token = std::exchange(token, token + request.q_len);
    const auto match = in_a.find(request.sequence);
    if (request.q_len == 0 || match == in_a.end() || !same_rows(*match->second.request, request)) continue;
    result.any_rows = true;
    for (const auto& [name, tensor] : {std::pair{"output", &LogicalOutputs::out},
                                       {"lse", &LogicalOutputs::lse},
                                       {"lse", &LogicalOutputs::lse_of_keys},
                                       {"max_logits", &LogicalOutputs::max_logits}}) {
      if ((of_a.*tensor).empty() || (of_b.*tensor).empty()) continue;
      const auto place = first_difference(of_a.*tensor, match->second.token, of_b.*tensor, b_token,
                                          request.q_len, a.heads.q);
      if (!place) continue;
      result.difference = fmt::format("{} of sequence {}, {}", name, request.sequence, *place);
      return result;
    }
  }
  return result;
}

}  // namespace attnfuzz::attention
