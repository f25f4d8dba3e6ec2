// The steps by which an attention case is shrunk.
#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <set>

#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/attention/shrink/simpler_placement.hpp"
#include "properties/attention/shrink/stage_edits.hpp"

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
/// The first few of revealing_values() are tried on a single head.
constexpr std::size_t kRevealingTries = 3;

bool is_at_power_of_two(int value) {
  return std::has_single_bit(static_cast<unsigned>(value)) ||
         std::has_single_bit(static_cast<unsigned>(value - 1));
}

/// Returns values in [low, value): the smallest few, powers of two, and values ever closer to `value`. Long
/// lengths are slow to try, so of those the powers of two, where kernels have their thresholds, come first.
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
/// `last_resorts` gets the edits that are slow to run and unlikely to keep the failure.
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

void simpler_options(const Call& call, const Contract& contract, Edits& edits) {
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const auto member = option.member;
    // Removing a feature turns off the options that refine it too, as a right window refines a window.
    if (!features_of_options([&](const OptionInfo& other) {
           return other.refines == std::string_view(option.feature);
         }).empty())
      edits.emplace_back([member, off = option.off()](Call& c) { c.options.*member = off; });
    if constexpr (std::is_same_v<T, int>) {
      for (const int less : smaller(call.options.*member, option.least))
        edits.emplace_back([=](Call& c) { c.options.*member = std::min(c.options.*member, less); });
    } else if constexpr (std::is_same_v<T, float>) {
      edits.emplace_back([=](Call& c) { c.options.*member = c.options.*member > 0 ? 1 : 0; });
    } else if constexpr (Option<T, Slot>::kIsPerHead) {
      edits.emplace_back([=](Call& c) { std::ranges::fill(c.options.*member, 1.0F); });
    }
  });
  for (const int splits : smaller(call.placement.splits, 1)) {
    edits.emplace_back([=](Call& c) { c.placement.splits = std::min(c.placement.splits, splits); });
  }
  edits.emplace_back([](Call& c) { std::fill(c.slopes.begin(), c.slopes.end(), 0.5F); });
  if (contract.dtypes.has(Dtype::bf16)) edits.emplace_back([](Call& c) { c.dtype = Dtype::bf16; });
}

void simpler_fp8(const Call& call, Edits& edits) {
  if (!call.fp8) return;
  edits.emplace_back([](Call& c) {
    if (c.fp8) c.fp8->dtype = Dtype::e4m3;
  });
  for (const auto member : kDescales) {
    for (const bool to_one : {true, false}) {
      edits.emplace_back([=](Call& c) {
        if (!c.fp8) return;
        std::vector<float>& descales = (*c.fp8).*member;
        const auto is_one = [](float descale) { return descale == 1; };
        if (std::all_of(descales.begin(), descales.end(), is_one)) return;
        for (std::size_t head = 0; head < descales.size(); ++head)
          descales[head] = to_one ? 1 : head % 2 == 0 ? 2 : 0.5F;
      });
    }
  }
}

void simpler_values(const Call& call, Edits& edits) {
  edits.emplace_back([](Call& c) { c.values = {}; });
  edits.emplace_back([](Call& c) {
    c.values = {.seed = c.values.seed, .v = c.values.v, .v_gain = c.values.v_gain, .probes = c.values.probes};
  });
  edits.emplace_back(
      [](Call& c) { c.values = {c.values.seed, c.values.scores, c.values.score_gain, c.values.needle}; });
  edits.emplace_back([](Call& c) { c.values.seed = 0; });
  edits.emplace_back([](Call& c) { c.values.score_gain = 1; });
  edits.emplace_back([](Call& c) { c.values.v_gain = 1; });
  edits.emplace_back([](Call& c) { c.values.k_gain = 1; });
  edits.emplace_back([](Call& c) {
    for (Request& request : c.requests) request.path.clear();
  });
  for (const int probe : call.values.probes) {
    edits.emplace_back([=](Call& c) {
      c.values.probes = c.values.probes.empty() ? std::vector<int>{} : std::vector{probe};
    });
  }
  edits.emplace_back([](Call& c) {
    for (Request& request : c.requests) request.prefix.reset();
  });
}

void simpler_mask(const Call& call, Edits& edits) {
  if (!call.mask) return;
  const auto add = [&](const std::function<void(Mask&)>& edit) {
    edits.emplace_back([edit](Call& c) {
      if (c.mask) edit(*c.mask);
    });
  };
  if (call.has_tree()) {
    // These try the smallest trees with a fork, and then a chain.
    add([](Mask& m) { m = m.parents.empty() ? tree_mask(0, {-1, 0, 0}) : m; });
    add([](Mask& m) { m = m.parents.empty() ? tree_mask(0, {-1, 0, 0, 1}) : m; });
    return add([](Mask& m) { m = tree_mask(0, {-1}); });
  }
  add([](Mask& m) { m.type = std::min(m.type, MaskType::same); });
  add([](Mask& m) { m.pattern = MaskPattern::none; });
  add([](Mask& m) { m.pattern = std::min(m.pattern, MaskPattern::random); });
  add([](Mask& m) { m.empty_rows = false; });
  add([](Mask& m) { m.hidden = Hidden::minus_infinity; });
  add([](Mask& m) { m.bias = 0; });
  add([](Mask& m) { m.bias = std::min(m.bias, 4.0F); });
  add([](Mask& m) { m.seed = 0; });
  add([](Mask& m) { m.broadcasting = Broadcasting::size_one; });
  for (const Axis axis : call.mask->broadcast.members()) add([=](Mask& m) { m.broadcast.set(axis, false); });
}

/// A step that keeps the failure may cost a new worker or a compilation, so these make many changes at once.
void leaps(const Call& call, const Contract& contract, Edits& edits) {
  using enum Feature;
  constexpr Features kOfLengths{empty_requests, empty_batch, several_requests, rows_without_keys};
  constexpr std::size_t kFewestToLeap = 3;
  Features removable = features_used(call) - kOfLengths - contract.always - Features{packed};
  if (!contract.has(packed)) removable.set(paged, false);
  if (removable.members().size() < kFewestToLeap) return;
  const Features of_placement = removable - kMathFeatures - Features{paged, far_offsets};
  for (const auto& [features, one_head] :
       {std::pair{removable, true}, {removable - Features{gqa}, false}, {of_placement, false}}) {
    edits.emplace_back([features, one_head](Call& c) {
      for (const Feature feature : features.members()) remove_feature(c, feature);
      if (!one_head) return;
      c.heads.q = c.heads.kv = 1;
      c.values = {};
    });
  }
}

/// A slight fault may show in one head of many only by luck, which would make it seem to need them.
void one_head_with_revealing_values(const Call& call, Edits& edits) {
  for (std::size_t kind = 0; kind < kRevealingTries && call.heads.q > 1; ++kind) {
    edits.emplace_back([kind](Call& c) {
      c.heads.q = c.heads.kv = 1;
      c.values = revealing_values(c).at(kind);
    });
  }
}

Edits call_edits(const Call& call, const Contract& contract) {
  Edits edits;
  Edits last_resorts;
  drop_requests(call, edits, last_resorts);
  leaps(call, contract, edits);
  fewer_heads(call, contract, edits);
  for (const Feature feature : features_used(call).members()) {
    // Removing the first two would make requests longer, and drop_requests() covers the third.
    if (feature == Feature::empty_requests || feature == Feature::empty_batch ||
        feature == Feature::several_requests)
      continue;
    edits.emplace_back([feature](Call& c) { remove_feature(c, feature); });
    // With one key, a wrong score shows only through one of these. A second key is the simpler way to show
    // it.
    if ((feature != Feature::sinks && feature != Feature::lse) || extents_of(call).max_kv_len != 1) continue;
    last_resorts.emplace_back([feature](Call& c) {
      remove_feature(c, feature);
      for (Request& request : c.requests) request.kv_len += request.kv_len == 1 ? 1 : 0;
    });
  }
  shorter_requests(call, contract, edits, last_resorts);
  simpler_options(call, contract, edits);
  simpler_fp8(call, edits);
  simpler_stages(call, contract, edits);
  simpler_values(call, edits);
  simpler_mask(call, edits);
  simpler_pages(call, contract, edits);
  simpler_layouts(call, contract, edits);
  one_head_with_revealing_values(call, edits);
  edits.insert(edits.end(), last_resorts.begin(), last_resorts.end());
  if (features_used(call).has_all({Feature::far_offsets, Feature::paged})) {
    for (std::size_t i = 0, count = edits.size(); i < count; ++i)
      edits.push_back(keeping_pages_far(edits[i]));
  }
  return edits;
}

void renumber_sequences(Case& c) {
  std::map<int, int> numbers;
  const auto renumber = [&](int& sequence) {
    sequence = numbers.try_emplace(sequence, static_cast<int>(numbers.size())).first->second;
  };
  for (Call& call : c.calls) {
    for (Request& request : call.requests) renumber(request.sequence);
  }
  for (Call& call : c.calls) {
    for (Request& request : call.requests) {
      if (request.prefix) renumber(request.prefix->sequence);
    }
  }
}

}  // namespace

std::vector<CaseEdit> simpler_cases(const Case& c, const Contract& contract) {
  std::vector<CaseEdit> edits;
  // An accuracy case needs all its calls, and they are already plain.
  if (c.accuracy) return edits;
  const auto count = std::ssize(c.calls);
  for (std::ptrdiff_t i = 0; count > 1 && i < count; ++i)
    edits.emplace_back([i](Case& d) { d.calls = {d.calls[i]}; });
  for (std::ptrdiff_t i = 0; count > 2 && i < count; ++i)
    edits.emplace_back([i](Case& d) { d.calls.erase(d.calls.begin() + i); });

  // Each edit is tried on all calls together, in case they must stay alike, and then on one call at a time.
  const auto shared = std::make_shared<const Contract>(contract);
  std::vector<CaseEdit> singly;
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    for (const CallEdit& edit : call_edits(c.calls[i], contract)) {
      const auto over = [edit, shared](std::ptrdiff_t first, std::ptrdiff_t calls) {
        return [=](Case& d) {
          for (Call& call : std::span(d.calls).subspan(first, calls)) {
            edit(call);
            round_to_multiples(call, *shared);
            repair(call);
            align_mask(*shared, call);
          }
          share_pools(d);
        };
      };
      edits.emplace_back(over(0, count));
      if (count > 1) singly.emplace_back(over(i, 1));
    }
  }
  edits.insert(edits.end(), singly.begin(), singly.end());
  edits.emplace_back(renumber_sequences);
  return edits;
}

}  // namespace attnfuzz::attention
