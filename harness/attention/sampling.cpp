#include "harness/attention/sampling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "problem/attention/shapes.hpp"

namespace attnfuzz {
namespace {

/// The last index that fits a narrow integer, or the first that does not.
bool at_integer_edge(std::int64_t index) {
  const auto at = [&](std::int64_t edge) { return index == edge - 1 || index == edge; };
  return at(1 << 8) || at(1 << 15) || at(1 << 16) || at(1 << 17);
}

bool is_suspect(const Call& call, const LogicalOutputs& outputs, std::int64_t token) {
  const TensorView out = outputs.out.from(token);
  for (int head = 0; head < call.heads.q; ++head) {
    if (!outputs.lse.empty() && std::isnan(outputs.lse.from(token).at(0, head, 0))) return true;
    for (int column = 0; column < call.heads.v_size; ++column) {
      if (!std::isfinite(out.at(0, head, column))) return true;
    }
  }
  return false;
}

}  // namespace

RowSample rows_to_judge(const Call& call, const LogicalOutputs& outputs, std::int64_t budget) {
  double work = 0;
  for (const Request& request : call.requests) work += static_cast<double>(request.q_len) * request.kv_len;
  const double share = static_cast<double>(budget) /
                       std::max(1.0, work * call.heads.q * (call.heads.qk_size + call.heads.v_size));

  RowSample sample{.complete = share >= 1};
  const std::int64_t batch = std::ssize(call.requests);
  constexpr std::int64_t kRequestsWithEdges = 16;
  bool have_suspect = false;
  std::int64_t token = 0;
  for (std::int64_t r = 0; r < batch; ++r) {
    const Request& request = call.requests[r];
    const bool with_edges = r < kRequestsWithEdges || r == batch - 1 || at_integer_edge(r);
    for (int row = 0; row < request.q_len; ++row, ++token) {
      const std::uint64_t draw = mix_bits(mix_bits(call.values.seed + 1) + token) >> 11U;
      bool wanted = static_cast<double>(draw) * 0x1p-53 < share || at_integer_edge(token) ||
                    (with_edges && (row == 0 || row == request.q_len - 1 ||
                                    at_integer_edge(request.kv_len - request.q_len + row)));
      if (!wanted && !have_suspect) wanted = have_suspect = is_suspect(call, outputs, token);
      if (!wanted) continue;
      if (sample.rows.empty() || sample.rows.back().request != r || sample.rows.back().end != row)
        sample.rows.push_back({r, row, row});
      ++sample.rows.back().end;
    }
  }
  return sample;
}

}  // namespace attnfuzz
