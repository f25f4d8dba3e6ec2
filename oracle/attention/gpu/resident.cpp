#include "oracle/attention/gpu/resident.hpp"

#include <algorithm>

namespace attnfuzz::oracle::gpu {
namespace {

/// The bytes [begin, end) that hold a view's elements.
struct Footprint {
  const std::byte* begin;
  const std::byte* end;
  TensorView* view;
};

void add_footprint(std::vector<Footprint>& footprints, TensorView& view, std::int64_t tokens,
                   std::int64_t heads, std::int64_t columns) {
  if (view.data == nullptr || tokens == 0 || columns == 0) return;
  const int element = bytes_of(view.dtype);
  Footprint footprint{view.data, view.data + element, &view};
  for (const std::int64_t reach :
       {(tokens - 1) * view.token_stride, (heads - 1) * view.head_stride, (columns - 1) * view.column_stride})
    (reach < 0 ? footprint.begin : footprint.end) += reach * element;
  footprints.push_back(footprint);
}

}  // namespace

Resident::Resident(Machine& machine, const Problem& problem, std::span<const RequestOutputs> outputs)
    : problem_(problem),
      requests_(problem.requests.begin(), problem.requests.end()),
      outputs_(outputs.begin(), outputs.end()) {
  const Heads& heads = problem.semantics.heads;
  std::vector<Footprint> footprints;
  for (std::size_t r = 0; r < requests_.size(); ++r) {
    RequestInputs& request = requests_[r];
    add_footprint(footprints, request.q, request.q_len, heads.q, heads.qk_size);
    add_footprint(footprints, request.k, request.kv_len, heads.kv, heads.qk_size);
    add_footprint(footprints, request.v, request.kv_len, heads.kv, heads.v_size);
    add_footprint(footprints, request.bias, request.q_len, heads.q, request.kv_len);
    if (outputs_.empty()) continue;
    add_footprint(footprints, outputs_[r].out, request.q_len, heads.q, heads.v_size);
    add_footprint(footprints, outputs_[r].lse, request.q_len, heads.q, 1);
  }
  std::erase_if(footprints, [&](const Footprint& one) { return machine.holds(one.begin); });
  constexpr std::less<> kBefore;
  std::sort(footprints.begin(), footprints.end(),
            [&](const Footprint& a, const Footprint& b) { return kBefore(a.begin, b.begin); });
  for (auto first = footprints.begin(); first != footprints.end();) {
    const std::byte* begin = first->begin;
    const std::byte* end = first->end;
    auto last = first;
    for (; last != footprints.end() && !kBefore(end, last->begin); ++last)
      end = std::max(end, last->end, kBefore);
    auto* copy = static_cast<std::byte*>(held_.emplace_back(machine.allocate(end - begin)).get());
    machine.upload(copy, begin, end - begin);
    for (; first != last; ++first) first->view->data = copy + (first->view->data - begin);
  }
}

}  // namespace attnfuzz::oracle::gpu
