// The dimensions along which a failing call is varied, to find the boundary of its fault.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "support/stable_sort.hpp"

namespace attnfuzz::attention {
namespace {

using Numbers = std::vector<std::int64_t>;
using Setter = std::function<void(Call&, int)>;

/// Tries the number just below, a far larger one, the one just above, and then the powers of two between.
Numbers ladder_from(std::int64_t value, std::int64_t far) {
  far = std::max(far, static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(2 * value))));
  Numbers numbers{value - 1, far + 1, value + 1};
  for (std::int64_t power = 2; power <= far; power *= 2) {
    if (power > value) numbers.push_back(power);
  }
  return numbers;
}

/// Orders the numbers by their ratio to `value`, with the nearest first.
Numbers nearest_first(std::int64_t value, Numbers numbers) {
  stable_sort_by(
      numbers, [&](std::int64_t number) { return 1024 * std::max(number, value) / std::min(number, value); });
  return numbers;
}

/// Requests that are as long as the longest change together with it.
void set_longest(Call& call, int Request::* length, int value) {
  const int longest = std::ranges::max(call.requests, {}, length).*length;
  for (Request& request : call.requests)
    request.*length = request.*length == longest ? value : std::min(request.*length, value);
}

void set_request_count(Call& call, int count) {
  int sequence = std::ranges::max(call.requests, {}, &Request::sequence).sequence;
  Request added = call.requests.back();
  added.pages.clear();
  added.prefix.reset();
  call.requests.resize(std::min<std::size_t>(call.requests.size(), count));
  while (std::ssize(call.requests) < count) {
    added.sequence = ++sequence;
    call.requests.push_back(added);
  }
}

void set_largest_page_id(Call& call, int id) {
  const int shift = id - sorted_pages(call).back();
  for (Request& request : call.requests) {
    for (std::int32_t& page : request.pages) page += shift;
  }
  int& pool = call.placement.paging->pool_pages;
  pool = static_cast<int>(std::min<std::int64_t>(std::int64_t{pool} + shift, INT32_MAX));
}

class DimensionList {
 public:
  DimensionList(const Case& c, int index, const Contract& contract)
      : case_(std::make_shared<const Case>(c)),
        contract_(std::make_shared<const Contract>(contract)),
        index_(index),
        call_(case_->calls.at(index)) {
    if (call_.requests.empty()) return;
    add_lengths();
    add_heads();
    add_pages();
    add_options();
    add_stages();
    add_absent_features();
  }

  std::vector<Dimension> dimensions;

 private:
  /// In `pattern`, the first {} stands for the values, and the second for a plural's "s".
  Dimension& add(const char* name, Dimension::Kind kind, int value, Numbers others, const char* pattern,
                 const Setter& set) {
    const auto at = [c = case_, contract = contract_, index = index_, set](std::int64_t number) {
      Case changed = *c;
      Call& call = changed.calls.at(index);
      set(call, static_cast<int>(std::min<std::int64_t>(number, INT32_MAX)));
      repair(call);
      align_mask(*contract, call);
      return attnfuzz::Case(std::move(changed));
    };
    const auto phrase = [pattern](const std::string& values, bool is_one) {
      return fmt::format(fmt::runtime(pattern), values, is_one ? "" : "s");
    };
    Dimension& added = dimensions.emplace_back(Dimension{name, kind, value, std::move(others), at, phrase});
    if (kind != Dimension::Kind::choice) added.nearest = multiples_of(1);
    return added;
  }

  static std::function<std::int64_t(std::int64_t)> multiples_of(int step) {
    return
        [step](std::int64_t wanted) { return std::max<std::int64_t>((wanted + step / 2) / step, 1) * step; };
  }

  static std::function<std::int64_t(std::int64_t)> members_of(const Sizes& sizes) {
    return [sizes](std::int64_t wanted) { return sizes.nearest(static_cast<int>(wanted)); };
  }

  void add_lengths() {
    using enum Dimension::Kind;
    const Extents extents = extents_of(call_);
    const auto add_length = [&](const char* name, int value, int step, int far, const char* pattern,
                                const Setter& set) {
      Numbers others = ladder_from(value / step, std::max(far / step, 1));
      for (std::int64_t& other : others) other *= step;
      if (value > 0) add(name, length, value, others, pattern, set).nearest = multiples_of(step);
    };
    if (contract_->lengths.has(LengthRule::q_equals_kv)) {
      add_length("kv_len", extents.max_kv_len,
                 std::lcm(contract_->q_len_multiple, contract_->kv_len_multiple), 256, "{} token{}",
                 [](Call& call, int tokens) {
                   set_longest(call, &Request::kv_len, tokens);
                   set_longest(call, &Request::q_len, tokens);
                 });
    } else {
      add_length("kv_len", extents.max_kv_len, contract_->kv_len_multiple, 1024, "{} key{}",
                 [](Call& call, int keys) { set_longest(call, &Request::kv_len, keys); });
      // More rows take more keys with them only where they would otherwise be left without any.
      const bool needs_keys = !features_used(call_).has(Feature::rows_without_keys);
      add_length("q_len", extents.max_q_len, contract_->q_len_multiple, 128, "{} query row{}",
                 [needs_keys, contract = contract_](Call& call, int rows) {
                   set_longest(call, &Request::q_len, rows);
                   if (!(needs_keys && features_used(call).has(Feature::rows_without_keys)) && !call.append &&
                       !contract->lengths.has(LengthRule::q_within_kv))
                     return;
                   for (Request& request : call.requests)
                     request.kv_len = std::max(request.kv_len, request.q_len);
                   round_to_multiples(call, *contract);
                 });
    }
    const auto batch = static_cast<int>(extents.batch);
    add("batch", count, batch, ladder_from(batch, 4), "{} request{}", set_request_count);
  }

  void add_heads() {
    using enum Dimension::Kind;
    const Heads heads = call_.heads;
    Numbers groups{heads.group() - 1, heads.group() + 1, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64};
    std::erase(groups, 0);
    groups = nearest_first(heads.group(), groups);
    groups.insert(groups.begin(), std::int64_t{2} * heads.group());
    add("group", count, heads.group(), groups, "{} query head{} per KV head",
        [](Call& call, int group) { call.heads.q = call.heads.kv * group; });
    add("kv_heads", count, heads.kv, ladder_from(heads.kv, 2), "{} KV head{}", [](Call& call, int kv) {
      call.heads.q = call.heads.group() * kv;
      call.heads.kv = kv;
    });
    const std::vector<Dtype> dtypes = contract_->dtypes.members();
    Numbers numbers(dtypes.size());
    std::ranges::transform(dtypes, numbers.begin(), [](Dtype dtype) { return static_cast<int>(dtype); });
    add("dtype", choice, static_cast<int>(call_.dtype), numbers, "{}", [](Call& call, int dtype) {
      call.dtype = static_cast<Dtype>(dtype);
    }).label = [](std::int64_t dtype) { return std::string(name_of(static_cast<Dtype>(dtype))); };
    if (contract_->takes_as_mla(call_)) return;

    const Sizes& sizes = contract_->head_dims_for(call_);
    const auto add_size = [&](const char* name, int value, const char* pattern, const Setter& set) {
      Numbers usual{8, 16, 32, 64, 72, 80, 96, 128, 192, 256, limits::kHeadSize};
      if (!sizes.listed.empty()) usual.assign(sizes.listed.begin(), sizes.listed.end());
      usual = nearest_first(value, usual);
      usual.insert(usual.begin(), {128, 64});
      add(name, count, value, usual, pattern, set).nearest = members_of(sizes);
    };
    if (heads.qk_size == heads.v_size) {
      return add_size("head_dim", heads.qk_size, "head size {}",
                      [](Call& call, int size) { call.heads.qk_size = call.heads.v_size = size; });
    }
    add_size("head_dim", heads.qk_size, "Q and K of head size {}",
             [](Call& call, int size) { call.heads.qk_size = size; });
    add_size("v_head_dim", heads.v_size, "V of head size {}",
             [](Call& call, int size) { call.heads.v_size = size; });
  }

  void add_pages() {
    using enum Dimension::Kind;
    const std::vector<std::int32_t> ids = sorted_pages(call_);
    if (ids.empty()) return;
    // If compacting the pool had kept the failure, the shrinker would have done so.
    const bool needs_large_ids = ids.back() > 2 * std::ssize(ids);
    const int size = call_.placement.paging->page_size;
    add("page_size", count, size, nearest_first(size, {1, 4, 8, 16, 32, 64, 128, 256, 512}), "page size {}",
        [is_permuted = !pages_in_order(call_.requests), largest = needs_large_ids ? ids.back() : 0](
            Call& call, int slots) {
          Paging& paging = *call.placement.paging;
          paging.page_size = slots;
          assign_pages_in_order(call);
          for (Request& request : call.requests) {
            for (std::int32_t& page : request.pages) page = is_permuted ? paging.pool_pages - 1 - page : page;
          }
          if (largest > paging.pool_pages) set_largest_page_id(call, largest);
        })
        .nearest = members_of(contract_->page_sizes);
    if (!needs_large_ids) return;
    const std::int64_t lowest = ids.back() - ids.front();
    add("page_id", count, ids.back(), {std::max<std::int64_t>(lowest, 1), std::int64_t{2} * ids.back()},
        "page id {}", set_largest_page_id);
  }

  void add_options() {
    using enum Dimension::Kind;
    if (const int splits = call_.placement.splits; splits > 0) {
      add("splits", length, splits, ladder_from(splits, 64), "{} split{}",
          [](Call& call, int number) { call.placement.splits = number; });
    }
    for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
      if constexpr (std::is_same_v<T, int>) {
        const int value = call_.options.*option.member;
        if (!option.is_on(call_.options) || value > limits::kLength) return;
        add(option.name, count, value, ladder_from(value, 16), option.text,
            [member = option.member](Call& call, int number) { call.options.*member = number; })
            .nearest = [least = option.least](std::int64_t wanted) {
          return std::max<std::int64_t>(wanted, least);
        };
      }
    });
  }

  void add_stages() {
    using enum Dimension::Kind;
    if (call_.lists) {
      add("list_width", length, call_.lists->width, ladder_from(call_.lists->width, 256), "lists of {}",
          [](Call& call, int width) { call.lists->width = width; })
          .nearest = members_of(contract_->list_widths);
    }
    const std::vector<ScaledFormat>& formats = contract_->scaled_formats;
    const auto own = call_.scaled ? std::ranges::find(formats, call_.scaled->format) : formats.end();
    if (own == formats.end()) return;
    Numbers all(formats.size());
    std::iota(all.begin(), all.end(), 0);
    add("scaled_format", choice, static_cast<int>(own - formats.begin()), all, "{}",
        [formats](Call& call, int index) {
          call.scaled = formats[index].has_descale
                            ? Scaled{formats[index], call.scaled->k_descale, call.scaled->v_descale}
                            : Scaled{formats[index]};
        })
        .label = [formats](std::int64_t index) { return text_of(formats[index]); };
  }

  /// Kernels often have a separate path for each of these, so a fault may need one of them to be absent.
  void add_absent_features() {
    const Features absent = contract_->features - features_used(call_);
    const auto add_absent = [&](Feature feature, const char* pattern,
                                void (*turn_on)(Call&, const Contract&)) {
      if (!absent.has(feature)) return;
      const Setter set = [turn_on, contract = contract_](Call& call, int is_on) {
        if (is_on != 0) turn_on(call, *contract);
      };
      add(names(feature).at(static_cast<std::size_t>(feature)), Dimension::Kind::choice, 0, {1}, pattern, set)
          .label = [](std::int64_t is_on) { return is_on != 0 ? "a" : "no"; };
    };
    add_absent(Feature::causal, "{} causal mask",
               [](Call& call, const Contract&) { call.options.causal = true; });
    add_absent(Feature::lse, "{} log-sum-exp",
               [](Call& call, const Contract&) { call.placement.with_lse = true; });
    add_absent(Feature::paged, "{} page table", [](Call& call, const Contract& contract) {
      call.placement.paging = Paging{.page_size = contract.page_sizes.nearest(16)};
      assign_pages_in_order(call);
    });
  }

  std::shared_ptr<const Case> case_;
  std::shared_ptr<const Contract> contract_;
  int index_;
  const Call& call_;
};

}  // namespace

std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract) {
  return DimensionList(c, index, contract).dimensions;
}

std::vector<attnfuzz::Case> revealing_values(const Case& c, int index) {
  std::vector<attnfuzz::Case> cases;
  for (const Values& values : revealing_values(c.calls.at(index))) {
    Case changed = c;
    Call& call = changed.calls.at(index);
    call.values = values;
    // Neighbouring entries of a random mask differ, so it shows a mask that is read in the wrong place.
    if (call.mask && !call.has_tree() && call.mask->pattern != MaskPattern::none)
      call.mask->pattern = MaskPattern::random;
    const bool is_allowed = is_valid(changed) && features_used(changed) == features_used(c);
    if (!is_allowed) call.mask = c.calls.at(index).mask;
    cases.emplace_back(std::move(changed));
  }
  return cases;
}

}  // namespace attnfuzz::attention
