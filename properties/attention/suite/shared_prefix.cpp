#include <algorithm>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_shared_prefix(Choices& choices, const Contract& contract, Size largest) {
  Contract paged = contract;
  paged.features = paged.features - Features{Feature::packed, Feature::far_offsets};
  Call shared = draw_small_call(choices, paged, std::min(largest, Size::small));
  const int page_size = shared.placement.paging->page_size;
  const int prefix = page_size * choices.between(1, 48 / page_size);
  for (Request& request : shared.requests) {
    request.kv_len = std::min(prefix + std::max(request.q_len, request.kv_len / 2), contract.max_kv_len);
    request.prefix.reset();
    if (&request != &shared.requests.front())
      request.prefix = Prefix{shared.requests.front().sequence, prefix};
  }
  conform(shared, paged);
  draw_values(choices, shared);
  draw_pages(choices, paged, shared);
  Call apart = shared;
  remove_feature(apart, Feature::shared_pages);
  return {{shared, apart}};
}

}  // namespace

extern const Property kSharedPrefix{
    "shared-prefix",
    "requests that share a prefix's pages equal requests with their own copies",
    1,
    {Feature::shared_pages},
    draw_shared_prefix};

}  // namespace attnfuzz::attention
