// The lengths, head sizes and options follow the tests of FlashAttention and vLLM. Batches and head counts
// are about half of theirs, so that the CPU back end runs more points. Options that only other libraries test
// are added.
#include "mutation/baselines/grid.hpp"

#include <cmath>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::baselines {
namespace {

using Lengths = std::pair<int, int>;

/// vLLM's tests use a pool of this many pages, so that a 32-bit index overflows.
constexpr int kVllmPool = 32768;

void add_request(int q_len, int kv_len, Call& call) {
  call.requests.push_back(
      {.sequence = static_cast<int>(call.requests.size()), .q_len = q_len, .kv_len = kv_len});
}

/// Follows FlashAttention's varlen tests, where each request is up to 20 tokens shorter than the maximum.
void prefills(Choices& choices, Call& call) {
  const auto [rows, keys] = choices.pick<Lengths>({{1, 147},
                                                   {113, 203},
                                                   {128, 217},
                                                   {113, 211},
                                                   {108, 256},
                                                   {256, 512},
                                                   {512, 256},
                                                   {97, 97},
                                                   {128, 128},
                                                   {239, 1}});
  for (int i = 0; i < 2; ++i) {
    const int q_len = choices.between(std::max(rows - 20, 1), rows);
    add_request(q_len, choices.between(std::max(keys - 20, 1), keys), call);
  }
}

/// Follows FlashAttention's KV cache tests: all requests have the same Q length, and any KV length that fits.
void decodes(Choices& choices, Call& call) {
  const auto [rows, capacity] = choices.pick<Lengths>(
      {{1, 128}, {1, 339}, {3, 1024}, {64, 800}, {64, 256}, {3, 799}, {16, 2048}, {1, 8192}, {128, 128}});
  for (int i = 0; i < 2; ++i) add_request(rows, choices.between(1, capacity), call);
  if (!choices.one_in(3)) call.placement.paging = Paging{choices.pick({256, 16, 1})};
}

/// Follows vLLM's tests of paged attention.
void served(Choices& choices, Call& call) {
  using Batch = std::array<Lengths, 3>;
  for (const auto& [q_len, kv_len] :
       choices.pick({Batch{{{1, 1328}, {5, 18}, {129, 463}}}, Batch{{{1, 523}, {1, 37}, {1, 2011}}}}))
    add_request(q_len, kv_len, call);
  call.placement.paging = Paging{choices.pick({16, 32})};
}

void cross_options(Choices& choices, Call& call) {
  Options& options = call.options;
  const int longest = call.requests.front().kv_len;
  options.causal = choices.one_in(2);
  if (choices.one_in(8)) options.alignment = Alignment::top_left;
  if (choices.one_in(2)) options.window_left = choices.between(0, longest);
  if (options.window_left >= 0 && !options.causal) options.window_right = choices.between(0, longest);
  if (choices.one_in(8)) options.scale = 0.3F;
  if (choices.one_in(3)) {
    // As in FlashAttention's tests, Q is scaled up with the cap. Otherwise the cap would have no effect.
    options.softcap = choices.pick({15.0F, 50.0F});
    call.values.score_gain = options.softcap / 4;
  }
  if (choices.one_in(8)) options.temperature_len = 32;
  const auto per_head = [&](float most) {
    std::vector<float> values(call.heads.q);
    for (float& value : values) value = most * static_cast<float>(choices.between(0, 1000)) / 1000;
    return values;
  };
  if (choices.one_in(4)) options.sinks = per_head(3);
  if (!choices.one_in(3)) return;
  for (Request& request : call.requests) request.slopes = per_head(0.3F);
}

/// Scatters the pages over a larger pool. In half of the calls, the requests share their first pages.
void shuffle_pages(Choices& choices, int least_pool, Call& call) {
  Paging& paging = *call.placement.paging;
  paging.pool_pages = std::max(3 * paging.pool_pages, least_pool);
  std::vector<std::int32_t> ids(paging.pool_pages);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<std::int32_t>(i);
  choices.shuffle(ids);
  for (Request& request : call.requests) {
    for (std::int32_t& page : request.pages) page = ids[page];
  }
  int common = choices.one_in(2) ? 0 : INT32_MAX;
  for (const Request& request : call.requests)
    common = std::min(common, std::max(request.kv_len - request.q_len, 0) / 2 / paging.page_size);
  for (Request& request : std::span(call.requests).subspan(common > 0 ? 1 : call.requests.size())) {
    request.prefix = Prefix{0, common * paging.page_size};
    std::copy_n(call.requests.front().pages.begin(), common, request.pages.begin());
  }
}

}  // namespace

attention::Case grid_case(const attention::Contract& contract, std::int64_t index) {
  RandomChoices choices(random_for(0, index));
  Call call;
  call.values.seed = static_cast<std::uint32_t>(index);
  call.dtype = choices.pick({Dtype::fp16, Dtype::bf16});
  const auto [q_heads, kv_heads] = choices.pick<Lengths>({{2, 2}, {3, 1}, {4, 2}, {6, 2}});
  std::vector sizes{32, 40, 59, 64, 64, 80, 96, 111, 128, 128, 160, 192, 224, 256};
  std::erase_if(sizes, [&](int size) { return !contract.head_dims.has(size); });
  const int size = choices.pick(sizes);
  call.heads = {q_heads, kv_heads, size, size};
  std::array{prefills, decodes, served}.at(index % 3)(choices, call);
  cross_options(choices, call);

  Placement& placement = call.placement;
  if (!contract.has(Feature::packed) && !placement.paging) placement.paging = Paging{16};
  placement.with_lse = choices.one_in(2);
  placement.splits = choices.pick({0, 0, 1, 4});
  placement.fused_kv = choices.one_in(3);
  attention::Case c{{call}};
  // As in FlashInfer's tests: a graph is captured on short requests, and replayed on the real ones.
  if (index % 3 == 1 && contract.has(Feature::graph) && choices.one_in(4)) {
    placement.launch = Launch::graph;
    c.calls = {call, call};
    for (Request& request : c.calls.front().requests)
      request.kv_len = std::min(request.kv_len, request.q_len);
  }
  const int least_pool = index % 3 == 2 && choices.one_in(2) ? kVllmPool : 0;
  for (Call& one : c.calls) {
    conform(one, contract);
    if (one.placement.paging) shuffle_pages(choices, least_pool, one);
  }
  share_pools(c);
  return c;
}

backward::Case grid_case(const backward::Contract& contract, std::int64_t index) {
  // Every third point of the forward grid is a batch of prefills.
  backward::Pass c{grid_case(backward::forward_of(contract), 3 * index).calls.front()};
  RandomChoices choices(random_for(1, index));
  c.deterministic = contract.has(Feature::deterministic) && choices.one_in(2);
  c.with_dlse = contract.has(Feature::dlse) && c.call.placement.with_lse && choices.one_in(2);
  return {{c}};
}

}  // namespace attnfuzz::baselines
