#include "properties/attention/shrink/simpler_sizes.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <set>

#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

/// Requests beyond this many are only dropped, not shortened one by one.
constexpr std::size_t kFewRequests = 16;
/// With more requests than this, a run is expensive, and the fault most likely needs their count or the last.
constexpr std::size_t kManyRequests = 4096;
/// Up to this many query heads are also tried with a KV head each.
constexpr int kFewHeads = 16;

/// A fault that needs exactly this many rows or keys, or more, probably comes from a threshold in the kernel.
constexpr int kLongLength = 1024;

bool is_at_power_of_two(int value) {
  return std::has_single_bit(static_cast<unsigned>(value)) ||
         std::has_single_bit(static_cast<unsigned>(value - 1));
}

}  // namespace

std::vector<int> smaller(int value, int low) {
  if (value <= low) return {};
  std::set<int> first;
  std::set<int> last;
  for (int small = low; small < std::min(value, low + 3); ++small) first.insert(small);
  for (int power = 128; power < std::min(value, 1 << 30); power *= 2) {
    first.insert(power + 1);
    // If one more than the power fails, the power itself is among the next values.
    if (power <= kLongLength || power + 1 == value) first.insert(power);
  }
  first.erase(value);
  for (int step = value / 2; step > 0; step /= 2) {
    const int closer = std::max(low, value - step);
    if (!first.contains(closer)) (closer > kLongLength ? last : first).insert(closer);
  }
  std::vector values(first.begin(), first.end());
  values.insert(values.end(), last.begin(), last.end());
  return values;
}

/// Requests are found by their sequence, so that one edit does the same to every call that has them.
void drop_requests(const Call& call, Edits& likely, Edits& last_resorts) {
  const std::size_t count = call.requests.size();
  Edits* edits = &likely;
  const auto drop = [&](std::size_t begin, std::size_t end, bool keep_instead) {
    auto chosen = std::make_shared<std::set<int>>();
    for (std::size_t i = begin; i < std::min(end, count); ++i) chosen->insert(call.requests[i].sequence);
    edits->emplace_back([chosen, keep_instead](Call& c) {
      std::erase_if(c.requests,
                    [&](const Request& r) { return chosen->contains(r.sequence) != keep_instead; });
    });
  };
  if (count < 2) return;
  for (std::size_t i = 0; i < std::min(count, kFewRequests); ++i) drop(i, i + 1, true);
  if (count > kManyRequests) {
    const std::size_t limit = std::bit_floor(count - 1);
    drop(count - kFewRequests, count, true);
    // A batch that has shrunk to a power of two, or to one more, has probably reached a limit of the
    // kernel's.
    if (count == limit + 1 || count == 2 * limit) edits = &last_resorts;
    for (const std::size_t kept : {limit / 2 + 1, limit, limit + 1}) drop(kept, count, false);
    drop(0, count / 2, false);
    return;
  }
  for (std::size_t run = count / 2; run > 0; run /= 2) {
    drop(count - run, count, false);
    for (std::size_t begin = 0; begin + run < count && begin < 4 * run; begin += run)
      drop(begin, begin + run, false);
  }
  for (std::size_t i = 4; i < std::min(count, kFewRequests); ++i) drop(i, i + 1, false);
  // A fault may need a second row in the packed tensor, whichever request it belongs to.
  if (count > 2) return;
  last_resorts.emplace_back([](Call& c) {
    if (c.requests.size() != 2) return;
    Request& last = c.requests.back();
    last.q_len += c.requests.front().q_len;
    last.kv_len = std::max({last.kv_len, last.q_len, c.requests.front().kv_len});
    c.requests.erase(c.requests.begin());
  });
}

void fewer_heads(const Call& call, const Contract& contract, Edits& edits) {
  const auto set = [&](int kv, int group) {
    edits.emplace_back([=](Call& c) {
      c.heads.kv = kv;
      c.heads.q = kv * group;
    });
  };
  const Heads& heads = call.heads;
  set(1, 1);
  for (const int kv : smaller(heads.kv, 1)) set(kv, heads.group());
  for (const int group : smaller(heads.group(), 1)) set(heads.kv, group);
  // A fault may need several query heads without needing them to share a KV head.
  if (heads.group() > 1 && heads.q <= kFewHeads) set(heads.q, 1);
  // The first head's slope or sink may be one that hides the fault.
  if (heads.kv > 1 && (!call.slopes.empty() || !call.options.sinks.empty())) {
    edits.emplace_back([](Call& c) {
      if (c.heads.kv < 2) return;
      const int group = c.heads.group();
      for (auto* list : {&c.slopes, &c.options.sinks}) {
        if (!list->empty()) list->erase(list->begin(), list->begin() + group);
      }
      c.heads.q -= group;
      --c.heads.kv;
    });
  }
  if (contract.takes_as_mla(call)) {
    edits.emplace_back([size = contract.head_dims_for(call).nearest(64)](Call& c) {
      c.heads.qk_size = c.heads.v_size = size;
      c.v_in_k = false;
    });
  }
  // The head size nearest to 64 is the simplest. Other sizes are tried only if the call does not have it.
  const int usual = contract.head_dims.nearest(64);
  for (const int wanted : {64, 8, 16, 32, 96, 128}) {
    const int size = contract.head_dims.nearest(wanted);
    if (size != usual && (heads.qk_size == usual || size >= heads.qk_size)) continue;
    edits.emplace_back([=](Call& c) {
      if (c.heads.v_size == c.heads.qk_size) c.heads.v_size = size;
      c.heads.qk_size = size;
    });
  }
}

/// Values that target an edge miss it once the lengths change. So shorter lengths are also tried with plain
/// values, which reveal faults well on short rows, and for a long row with probes on its new last keys.
void shorter_requests(const Call& call, const Contract& contract, Edits& likely, Edits& last_resorts) {
  Edits* chosen = &likely;
  const bool aimed = call.values.v != ValuePattern::normal || call.values.scores != ScorePattern::normal;
  const bool is_long = extents_of(call).max_kv_len > kLongLength;
  const auto change_one = [&](int sequence, int fewer_rows, int fewer_keys) {
    const CallEdit edit = [=](Call& c) {
      for (Request& request : c.requests) {
        if (sequence >= 0 && request.sequence != sequence) continue;
        request.q_len = std::max(request.q_len - fewer_rows, std::min(request.q_len, 1));
        request.kv_len = std::max(request.kv_len - fewer_keys, std::min(request.kv_len, 1));
      }
      c.values.needle = std::clamp(extents_of(c).max_kv_len - 1, 0, c.values.needle);
    };
    chosen->push_back(edit);
    if (is_long) {
      chosen->emplace_back([edit](Call& c) {
        edit(c);
        c.values = revealing_values(c).at(kProbesAtTheEnd);
      });
    }
    if (!aimed) return;
    chosen->emplace_back([edit](Call& c) {
      edit(c);
      c.values = {};
    });
  };
  // Requests that must be alike can only change together.
  const bool alike = call.requests.size() > 1 && contract.has_alike_requests();
  const auto change = [&](int sequence, int fewer_rows, int fewer_keys) {
    if (alike) change_one(-1, fewer_rows, fewer_keys);
    change_one(sequence, fewer_rows, fewer_keys);
  };
  // This makes requests longer, but nothing else removes rows without keys if the fault needs all rows.
  if (features_used(call).has(Feature::rows_without_keys)) {
    likely.emplace_back([](Call& c) {
      for (Request& request : c.requests) request.kv_len = std::max(request.kv_len, request.q_len);
    });
  }
  if (call.requests.size() > kFewRequests) return change(-1, limits::kLength, limits::kLength);
  for (const Request& request : call.requests) {
    const int q = request.q_len;
    const int kv = request.kv_len;

    for (const auto& [rows, keys] : {std::pair{1, 1}, {1, 2}, {2, 2}, {1, 4}, {4, 4}}) {
      if (rows <= q && keys <= kv && rows + keys < q + kv) change(request.sequence, q - rows, kv - keys);
    }
    // Just below a threshold, each try is a slow call that is unlikely to fail.
    const auto shorten = [&](int fewer_rows, int fewer_keys) {
      const auto is_unlikely = [](int length, int fewer) {
        return fewer > 0 && length >= kLongLength && is_at_power_of_two(length) &&
               length - fewer > length / 8;
      };
      chosen = is_unlikely(q, fewer_rows) || is_unlikely(kv, fewer_keys) ? &last_resorts : &likely;
      change(request.sequence, fewer_rows, fewer_keys);
      chosen = &likely;
    };
    for (const int rows : smaller(q, 1)) shorten(q - rows, 0);
    for (const int keys : smaller(kv, 1)) shorten(0, kv - keys);
    for (const int both : smaller(std::min(q, kv), 1))
      shorten(std::min(q, kv) - both, std::min(q, kv) - both);
    // Removing whole tiles keeps the length's remainder, which a fault at a tile's edge needs.
    for (int tile = 1 << 15; tile >= 8; tile /= 2) {
      if (tile < kv) shorten(0, tile);
      if (tile < q) shorten(tile, 0);
    }
  }
}

}  // namespace attnfuzz::attention
