#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::attention {
namespace {

struct Scale {
  int batch;
  int q_len;
  int kv_len;
  std::int64_t work;
};

Scale scale_of(Size size) {
  if (size == Size::tiny) return {4, 20, 80, 1 << 19};
  return size == Size::small ? Scale{6, 40, 200, 1 << 23} : Scale{12, 300, 1100, 1 << 26};
}

int draw_head_size(Choices& choices, const Sizes& sizes) {
  if (!sizes.listed.empty()) return choices.pick(sizes.listed);
  if (choices.one_in(4)) return sizes.nearest(choices.between(1, sizes.max));
  return sizes.nearest(choices.pick({64, 64, 64, 128, 128, 128, 8, 16, 32, 72, 80, 96, 192, 256, sizes.max}));
}

/// The kinds of batch that a serving engine runs.
enum class Phase { mixed, decode, verify, prefill, chunk };

void draw_request(Choices& choices, const Call& call, Phase phase, int drafts, Scale scale,
                  Request& request) {
  if (phase == Phase::mixed)
    phase = choices.pick({Phase::decode, Phase::verify, Phase::prefill, Phase::chunk});
  request.kv_len = draw_length(choices, call, phase == Phase::prefill ? scale.q_len : scale.kv_len);
  request.q_len = phase == Phase::decode ? 1 : phase == Phase::verify ? drafts : request.kv_len;
  if (phase == Phase::chunk) request.q_len = draw_length(choices, call, scale.q_len);
  request.q_len = std::min(request.q_len, request.kv_len);
  switch (choices.between(0, 31)) {
    case 26:
    case 27: request.q_len = 0; return;
    case 28: request.kv_len = 0; return;
    case 29: request.q_len = request.kv_len = 0; return;
    case 30:
    case 31:
      request.kv_len = std::min(request.kv_len, scale.q_len);
      request.q_len = request.kv_len + draw_length(choices, call, scale.q_len);
      return;
    default: return;
  }
}

/// Halves the longest lengths until the work is within the budget, or nothing is long.
void shorten(const Contract& contract, std::int64_t budget, Call& call) {
  constexpr int kShort = 24;
  while (work_of(call) > budget) {
    Request& longest = *std::ranges::max_element(call.requests, {}, &Request::total_len);
    if (longest.total_len() <= kShort) return;
    for (Request& request :
         contract.has_alike_requests() ? std::span(call.requests) : std::span(&longest, 1)) {
      request.q_len = (request.q_len + 1) / 2;
      request.kv_len = (request.kv_len + 1) / 2;
    }
  }
}

/// Fits the call to the budget. It drops heads and requests before it cuts lengths, which test tile edges.
void fit(Choices& choices, const Contract& contract, std::int64_t budget, Call& call) {
  while (work_of(call) > budget && (call.requests.size() > 2 || call.heads.q > 4)) {
    if (call.requests.size() > 1 && !choices.one_in(2)) {
      call.requests.pop_back();
    } else if (call.heads.kv > 2) {
      set_heads(contract, call.heads.kv - 1, call.heads.group(), call.heads);
    } else if (choices.one_in(2)) {
      set_heads(contract, call.heads.kv, (call.heads.group() + 1) / 2, call.heads);
    } else {
      break;
    }
  }
  shorten(contract, budget, call);
}

/// Draws shared prefixes, broadcast K and V, and sometimes an empty batch. The lengths must be drawn first.
void draw_sharing(Choices& choices, const Contract& contract, Call& call) {
  if (call.placement.paging && contract.has(Feature::shared_pages) && choices.one_in(3))
    draw_prefixes(choices, call);
  if (choices.model == nullptr)
    call.broadcast_kv = contract.has(Feature::broadcast_kv) && call.heads.kv > 1 && choices.one_in(12);
  if (choices.one_in(64)) {
    for (Request& request : call.requests) request.q_len = 0;
    if (choices.one_in(2) && !contract.lengths.has(LengthRule::some_request)) call.requests.clear();
  }
}

}  // namespace

void set_heads(const Contract& contract, int kv, int group, Heads& heads) {
  group = contract.has(Feature::gqa) ? std::min(group, contract.max_heads) : 1;
  heads.kv = std::min(kv, contract.max_heads / group);
  heads.q = heads.kv * group;
}

void apply_limits(const Contract& contract, Call& call) {
  for (Request& request : call.requests) {
    request.q_len = std::min(request.q_len, contract.max_q_len);
    request.kv_len = std::min(request.kv_len, contract.max_kv_len);
  }
  conform_lengths(call, contract);
}

void set_batch(const Contract& contract, int batch, Call& call) {
  call.requests.resize(std::min(batch, contract.has(Feature::several_requests) ? contract.max_batch : 1));
  for (std::size_t i = 0; i < call.requests.size(); ++i) call.requests[i].sequence = static_cast<int>(i);
}

void draw_prefixes(Choices& choices, Call& call) {
  const Request& first = call.requests.front();
  for (Request& request : std::span(call.requests).subspan(1)) {
    const int common = std::min(first.kv_len, request.kv_len);
    if (common == 0 || !choices.mostly_uses(Feature::shared_pages, 4)) continue;
    request.prefix = Prefix{first.sequence, choices.one_in(2) && !choices.forced.has(Feature::shared_pages)
                                                ? draw_length(choices, call, common)
                                                : common};
  }
}

void draw_mixed_lengths(Choices& choices, int rows, int keys, Call& call) {
  DerivedChoices lengths(choices);
  for (Request& request : call.requests)
    draw_request(lengths, call, Phase::mixed, 2, {0, rows, keys}, request);
}

int draw_length(Choices& choices, const Call& call, int max) {
  const int style = choices.between(0, 4);
  if (style == 0) return choices.between(1, std::min(max, 8));
  if (style <= 2) return choices.between(1, max);
  const int page = call.placement.paging ? call.placement.paging->page_size : 16;
  int tile = choices.pick({page, page, 8, 16, 32, 64, 128, 256});
  while (tile > max) tile /= 2;
  const int edge = tile * choices.between(1, max / tile);
  return std::clamp(edge + choices.pick({1, 0, -1}), 1, max);
}

void draw_paging(Choices& choices, const Contract& contract, Call& call) {
  call.placement.paging.reset();
  for (Request& request : call.requests) request.pages.clear();
  if (!contract.has(Feature::paged) || (contract.has(Feature::packed) && choices.between(0, 2) == 0)) return;
  const Sizes& sizes = contract.page_sizes;
  int& size = call.placement.paging.emplace().page_size;
  if (!sizes.listed.empty()) {
    size = choices.pick(sizes.listed);
  } else if (choices.one_in(4)) {
    size = sizes.nearest(sizes.multiple_of * choices.between(1, std::max(3, 256 / sizes.multiple_of)));
  } else {
    size = sizes.nearest(
        choices.pick({16, 16, 16, 1, 1, 2, 3, 4, 5, 7, 8, 12, 24, 32, 32, 48, 64, 96, 128, 192, 256}));
  }
}

void draw_lengths(Choices& choices, const Contract& contract, Size size, Call& call) {
  const Phase phase =
      choices.pick({Phase::mixed, Phase::mixed, Phase::decode, Phase::verify, Phase::prefill, Phase::chunk});
  const int drafts = choices.between(2, 8);
  // This imitates a graph that was captured for more requests than are still running.
  const bool mostly_padding = contract.has(Feature::empty_requests) && call.requests.size() > 2 &&
                              choices.one_in(phase == Phase::decode ? 3 : 16);
  for (Request& request : call.requests) {
    request.prefix.reset();
    draw_request(choices, call, phase, drafts, scale_of(size), request);
    if (mostly_padding && !choices.one_in(3)) request.q_len = request.kv_len = 0;
  }
  apply_limits(contract, call);
  shorten(contract, 4 * scale_of(size).work, call);
}

void draw_configuration(Choices& choices, const Contract& contract, Call& call) {
  call.placement.form = contract.form;
  call.dtype = choices.pick(contract.dtypes.members());
  draw_fp8(choices, contract, call);
  call.heads.qk_size = call.heads.v_size = draw_head_size(choices, contract.head_dims_for(call));
  if (contract.has(Feature::v_head_size) && choices.one_in(4))
    call.heads.v_size = draw_head_size(choices, contract.head_dims_for(call));
  const int kv_heads = choices.pick({1, 1, 2, 2, 2, 3, 4, 8});
  const int group =
      choices.one_in(6) ? choices.between(2, 16) : choices.pick({1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12});
  set_heads(contract, kv_heads, group, call.heads);
  draw_mla(choices, contract, call);
  draw_paging(choices, contract, call);
}

void draw_shape(Choices& choices, const Contract& contract, Size size, Call& call) {
  draw_configuration(choices, contract, call);
  const Scale scale = scale_of(size);
  set_batch(contract, choices.between(1, scale.batch), call);
  draw_lengths(choices, contract, size, call);
  fit(choices, contract, scale.work * (call.v_in_k && size == Size::small ? 2 : 1), call);
  if (size > Size::tiny) draw_many_absorbed_heads(choices, contract, call);
  draw_sharing(choices, contract, call);
}

void draw_requests(Choices& choices, const Contract& contract, Size size, Call& call) {
  const Scale scale = scale_of(size);
  call.requests.clear();
  set_batch(contract, choices.between(1, scale.batch), call);
  draw_lengths(choices, contract, size, call);
  while (work_of(call) > scale.work && call.requests.size() > 2) call.requests.pop_back();
  draw_sharing(choices, contract, call);
}

}  // namespace attnfuzz::attention
