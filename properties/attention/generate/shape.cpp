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

void set_heads(const Contract& contract, int kv, int group, Heads& heads) {
  group = contract.has(Feature::gqa) ? std::min(group, contract.max_heads) : 1;
  heads.kv = std::min(kv, contract.max_heads / group);
  heads.q = heads.kv * group;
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

void draw_prefixes(Choices& choices, Call& call) {
  const Request& first = call.requests.front();
  for (Request& request : std::span(call.requests).subspan(1)) {
    const int common = std::min(first.kv_len, request.kv_len);
    if (common == 0 || choices.one_in(4)) continue;
    request.prefix = Prefix{first.sequence, choices.one_in(2) ? draw_length(choices, call, common) : common};
  }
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

/// The kinds of large call, in the order in which a run takes them.
enum class Extreme {
  keys_past_15_bits,
  many_tiles,
  requests_past_8_bits,
  padding_past_16_bits,
  grouped_heads_past_16_bits,
  rows_past_16_bits,
  keys_past_16_bits,
  rows_among_padding,
  requests_past_16_bits,
  heads_past_16_bits,
};
constexpr int kExtremes = static_cast<int>(Extreme::heads_past_16_bits) + 1;

/// Empty requests cost almost nothing, so even a slow subject can run a very large batch of them.
void empty_most_requests(Call& call) {
  for (std::size_t i = 0; i + 8 < call.requests.size(); ++i) {
    if (i % 1021 != 0) call.requests[i].q_len = call.requests[i].kv_len = 0;
  }
}

/// Makes one count large and all others small, so that the case stays affordable.
void draw_large(Choices& choices, const Contract& contract, Call& call) {
  const auto short_requests = [&](int batch, int q_len, int kv_len) {
    set_batch(contract, batch, call);
    DerivedChoices lengths(choices);
    for (Request& request : call.requests)
      draw_request(lengths, call, Phase::mixed, 2, {batch, q_len, kv_len}, request);
  };
  const auto small_heads = [&](int group, int size) {
    set_heads(contract, 1, group, call.heads);
    call.heads.qk_size = call.heads.v_size =
        contract.head_dims_for(call).nearest(std::min(call.heads.qk_size, size));
    call.v_in_k = false;
  };
  const auto small_pages = [&](int size) {
    auto& paging = call.placement.paging;
    if (paging) paging->page_size = contract.page_sizes.nearest(std::min(paging->page_size, size));
    return paging ? paging->page_size : 1;
  };
  const auto set_one = [&](int q_len, int kv_len) {
    Request& request = call.requests[choices.below(call.requests.size())];
    request.q_len = q_len;
    request.kv_len = kv_len;
  };
  const int past = choices.pick({1, 2, 17, 300, 1000});
  const int few = choices.between(1, 4);
  const auto extreme =
      static_cast<Extreme>(choices.extreme ? *choices.extreme % kExtremes : choices.below(kExtremes));
  switch (extreme) {
    case Extreme::keys_past_15_bits:
    case Extreme::keys_past_16_bits:  // One long request lies among short ones.
      if (contract.takes_as_mla(call)) {
        set_heads(contract, 1, std::min(call.heads.group(), 2), call.heads);
      } else {
        small_heads(choices.pick({1, 1, 2, 4}), 32);
      }
      short_requests(choices.between(1, 8), 8, 100);
      return set_one(few, (extreme == Extreme::keys_past_15_bits ? 1 << 15 : 1 << 16) + past);
    case Extreme::many_tiles: {
      set_heads(contract, std::min(call.heads.kv, 2), std::min(call.heads.group(), 4), call.heads);
      short_requests(few, 300, 1100);
      const int rows = draw_length(choices, call, 2100);
      return set_one(rows, rows + draw_length(choices, call, 4200) - 1);
    }
    case Extreme::requests_past_8_bits:
      small_heads(choices.pick({1, 2, 4}), 64);
      return short_requests(256 + few, 4, 40);
    case Extreme::padding_past_16_bits:
    case Extreme::requests_past_16_bits: {  // This exceeds a grid's limit in y or z.
      small_heads(1, 64);
      short_requests(small_pages(4) > 16 ? 1024 + few : 65536 + few, 1, 2);
      if (extreme == Extreme::requests_past_16_bits || !contract.has(Feature::empty_requests)) return;
      return empty_most_requests(call);
    }
    case Extreme::rows_among_padding:  // The product of the two counts passes 2^31, even in tiles of 8 rows.
      small_heads(4, 8);
      if (small_pages(4) > 16 || contract.form != Form::thd || !contract.has(Feature::empty_requests) ||
          !contract.lengths.empty())
        return short_requests(few, 8, 100);
      short_requests(65536 + few, 1, 2);
      empty_most_requests(call);
      call.requests.back().q_len = 65536 + past;
      call.requests.back().kv_len = few;
      return;
    case Extreme::grouped_heads_past_16_bits:
    case Extreme::heads_past_16_bits: {
      const bool grouped = extreme == Extreme::grouped_heads_past_16_bits && contract.has(Feature::gqa);
      small_heads(1, grouped ? 8 : 64);
      const bool large_pages = small_pages(2) > 2;
      set_heads(contract,
                grouped       ? 257
                : large_pages ? 256 + few
                              : 65535 + few,
                grouped ? 256 : 1, call.heads);
      short_requests(1, 1, 2);
      return set_one(1, 2);
    }
    case Extreme::rows_past_16_bits:
      small_heads(choices.pick({1, 2}), 16);
      short_requests(few, 8, 100);
      return set_one(65536 + past, draw_length(choices, call, 40));
  }
}

}  // namespace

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

void draw_shape(Choices& choices, const Contract& contract, Size size, Call& call) {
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

  if (size == Size::large) {
    draw_large(choices, contract, call);
    apply_limits(contract, call);
    const Extents extents = extents_of(call);
    if (contract.has_alike_requests() && std::max(extents.max_q_len, extents.max_kv_len) > 1024)
      call.requests.resize(std::min<std::size_t>(call.requests.size(), 2));
    return;
  }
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
