#include "problem/attention/case.hpp"

#include <algorithm>
#include <functional>

#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {

std::vector<CallGroup> call_groups(const Case& c) {
  const auto replayed = [&](std::size_t i) { return c.calls[i].placement.launch == Launch::graph; };
  std::vector<CallGroup> groups;
  for (std::size_t begin = 0, end = 0; begin < c.calls.size(); begin = end) {
    end = begin + 1;
    while (replayed(begin) && end < c.calls.size() && replayed(end)) ++end;
    groups.emplace_back(&c.calls[begin], end - begin);
  }
  return groups;
}

Features features_used(const Case& c) {
  Features used;
  for (const Call& call : c.calls) used = used | features_used(call);
  return used;
}

std::int64_t work_of(const Case& c) {
  std::int64_t work = 0;
  for (const Call& call : c.calls) work = saturating_sum(work, work_of(call));
  return work;
}

CallSizes sizes_of(const Call& call) {
  using enum Quantity;
  const auto count = static_cast<int>(call.requests.size());
  const Heads& heads = call.heads;
  CallSizes sizes{count, count, call.dtype, call.fp8 ? std::optional(call.fp8->dtype) : std::nullopt,
                  heads.v_size};
  sizes.quantities = {{batch, count},         {q_heads, heads.q},        {kv_heads, heads.kv},
                      {group, heads.group()}, {head_dim, heads.qk_size}, {splits, call.placement.splits}};
  if (call.placement.paging) sizes.quantities[page_size] = call.placement.paging->page_size;
  for (const Request& request : call.requests) {
    sizes.lengths.push_back({request.q_len, request.kv_len});
    if (!request.pages.empty())
      sizes.quantities[page_id] = std::max(sizes.quantities[page_id], std::ranges::max(request.pages));
  }
  return sizes;
}

std::vector<CallSizes> sizes_of(const Case& c) {
  std::vector<CallSizes> all(c.calls.size());
  std::ranges::transform(c.calls, all.begin(), [](const Call& call) { return sizes_of(call); });
  return all;
}

std::vector<std::string> describe(const Case& c) {
  std::vector<std::string> lines(c.calls.size());
  std::ranges::transform(c.calls, lines.begin(), [](const Call& call) { return describe(call); });
  return lines;
}

Configuration configuration_of(const Call& call) {
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  const Placement& placement = call.placement;
  const Heads& heads = call.heads;
  Configuration numbers{number(call.dtype), heads.kv, heads.group(), heads.qk_size, heads.v_size};
  numbers.insert(
      numbers.end(),
      {call.has_request_slopes() ? 2 : number(!call.slopes.empty()), call.mask ? number(call.mask->type) : -1,
       number(call.append), placement.paging ? placement.paging->page_size : 0, number(placement.with_lse),
       placement.splits, call.fp8 ? number(call.fp8->dtype) : -1, number(call.fp8 && call.fp8->with_q),
       number(call.v_in_k), placement.cache ? number(*placement.cache) : -1});
  const KeyLists lists = call.lists.value_or(KeyLists{0});
  const Rotary rotary = call.rotary.value_or(Rotary{});
  numbers.insert(numbers.end(),
                 {lists.width, number(lists.lengths != ListLengths::none), lists.block.rows, lists.block.keys,
                  rotary.size, number(rotary.interleaved),
                  call.scaled ? number(std::hash<std::string>()(text_of(call.scaled->format))) : 0});
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if constexpr (Option<T, Slot>::kIsPerHead) {
      numbers.push_back(number(option.is_on(call.options)));
    } else {
      numbers.push_back(number(std::hash<T>()(call.options.*option.member)));
    }
  });
  return numbers;
}

std::vector<Configuration> configurations_in(const Case& c) {
  std::vector<Configuration> all(c.calls.size());
  std::ranges::transform(c.calls, all.begin(), configuration_of);
  return all;
}

}  // namespace attnfuzz::attention
