// Calls in which one count is very large and all the others are small, so that the case stays affordable.
#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/attention/large/outline.hpp"
#include "properties/attention/shrink/edits.hpp"

namespace attnfuzz::attention {
namespace {

/// The kinds, in the order in which a run takes them.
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
  skewed_batch,
};
constexpr int kExtremes = static_cast<int>(Extreme::skewed_batch) + 1;

class ExtremeShape {
 public:
  ExtremeShape(Choices& choices, const Contract& contract, Call& call)
      : choices_(choices),
        contract_(contract),
        call_(call),
        past_(choices.pick({1, 2, 17, 300, 1000})),
        few_(choices.between(1, 4)) {}

  void draw(Extreme extreme) {
    switch (extreme) {
      case Extreme::keys_past_15_bits: return long_request(1 << 15);
      case Extreme::keys_past_16_bits: return long_request(1 << 16);
      case Extreme::many_tiles: return many_tiles();
      case Extreme::requests_past_8_bits:
        small_heads(choices_.pick({1, 2, 4}), 64);
        return short_requests(256 + few_, 4, 40);
      case Extreme::padding_past_16_bits: return many_requests(contract_.has(Feature::empty_requests));
      case Extreme::requests_past_16_bits: return many_requests(false);
      case Extreme::rows_among_padding: return rows_among_padding();
      case Extreme::grouped_heads_past_16_bits: return many_heads(contract_.has(Feature::gqa));
      case Extreme::heads_past_16_bits: return many_heads(false);
      case Extreme::rows_past_16_bits: return many_rows();
      case Extreme::skewed_batch: return skewed_batch();
    }
  }

 private:
  void short_requests(int batch, int rows, int keys) {
    set_batch(contract_, batch, call_);
    draw_mixed_lengths(choices_, rows, keys, call_);
  }

  void small_heads(int group, int size) {
    set_heads(contract_, 1, group, call_.heads);
    call_.heads.qk_size = call_.heads.v_size =
        contract_.head_dims_for(call_).nearest(std::min(call_.heads.qk_size, size));
    call_.v_in_k = false;
  }

  /// Returns the page size, which is 1 for a call without pages.
  int small_pages(int size) {
    auto& paging = call_.placement.paging;
    if (paging) paging->page_size = contract_.page_sizes.nearest(std::min(paging->page_size, size));
    return paging ? paging->page_size : 1;
  }

  void set_one(int rows, int keys) {
    Request& request = call_.requests[choices_.below(call_.requests.size())];
    request.q_len = rows;
    request.kv_len = keys;
  }

  /// Requests that must be alike would all become as long as the longest.
  int beside_a_long_one(int batch) const {
    return contract_.has_alike_requests() ? std::min(batch, 2) : batch;
  }

  void long_request(int limit) {
    if (contract_.takes_as_mla(call_)) {
      set_heads(contract_, 1, std::min(call_.heads.group(), 2), call_.heads);
    } else {
      small_heads(choices_.pick({1, 1, 2, 4}), 32);
    }
    short_requests(beside_a_long_one(choices_.between(1, 8)), 8, 100);
    set_one(few_, limit + past_);
  }

  void many_tiles() {
    set_heads(contract_, std::min(call_.heads.kv, 2), std::min(call_.heads.group(), 4), call_.heads);
    short_requests(beside_a_long_one(few_), 300, 1100);
    const int rows = draw_length(choices_, call_, 2100);
    set_one(rows, rows + draw_length(choices_, call_, 4200) - 1);
  }

  /// Empty requests cost almost nothing, so even a slow subject can run a very large batch of them.
  void empty_most_requests() {
    for (std::size_t i = 0; i + 8 < call_.requests.size(); ++i) {
      if (i % 1021 != 0) call_.requests[i].q_len = call_.requests[i].kv_len = 0;
    }
  }

  /// This exceeds a grid's limit in y or z. With large pages, the requests share one, or have the narrowest
  /// heads.
  void many_requests(bool mostly_empty) {
    const bool has_large_pages = small_pages(4) > 16;
    small_heads(1, has_large_pages ? 1 : 64);
    short_requests(65536 + few_, 1, 2);
    if (mostly_empty) return empty_most_requests();
    if (!has_large_pages || !contract_.has(Feature::shared_pages)) return;
    call_.requests.front().q_len = 1;
    call_.requests.front().kv_len = 2;
    for (Request& request : std::span(call_.requests).subspan(1)) request.prefix = Prefix{0, 2};
  }

  /// A kernel that plans by the batch's totals meets a few requests that are nothing like the others.
  void skewed_batch() {
    if (contract_.form != Form::thd || contract_.has_alike_requests()) return many_tiles();
    const int page_size = small_pages(16);
    small_heads(draw_log_uniform(choices_, 1, 16), 8);
    short_requests(choices_.between(1 << 15, 1 << 16) / call_.heads.q, 1, 2);
    const auto in_table = limits::kTableEntries / 4 / std::ssize(call_.requests) * page_size;
    const int most_keys =
        call_.placement.paging ? static_cast<int>(std::min<std::int64_t>(in_table, 1 << 14)) : 1 << 14;
    for (int n = 0; n < few_; ++n) {
      const int keys = draw_log_uniform(choices_, std::max(most_keys / 16, 1), most_keys);
      set_one(std::min(draw_log_uniform(choices_, 1, 256), keys), keys);
    }
  }

  /// The product of the two counts passes 2^31, even in tiles of 8 rows.
  void rows_among_padding() {
    if (contract_.form != Form::thd || !contract_.has(Feature::empty_requests) ||
        contract_.restricts_lengths())
      return many_rows();
    small_heads(4, 8);
    small_pages(4);
    short_requests(65536 + few_, 1, 2);
    empty_most_requests();
    call_.requests.back().q_len = 65536 + past_;
    call_.requests.back().kv_len = few_;
    needs_more_rows_than_keys = true;
  }

  void many_heads(bool grouped) {
    const bool has_large_pages = small_pages(2) > 2;
    small_heads(1, grouped || has_large_pages ? 8 : 64);
    // Each KV head has a whole page, or a whole multiple of tokens, however little of it is used.
    const int tokens = std::max({small_pages(2), contract_.q_len_multiple, contract_.kv_len_multiple});
    const std::int64_t per_head = std::int64_t{tokens} * std::max(call_.heads.qk_size, 64);
    const int most_kv = static_cast<int>(std::clamp<std::int64_t>((1 << 27) / per_head, 1, 65535 + few_));
    const int kv = grouped ? std::min(257, most_kv) : most_kv;
    set_heads(contract_, kv, grouped ? 65535 / kv + 1 : 1, call_.heads);
    short_requests(1, 1, 2);
    set_one(1, 2);
  }

  /// If one request cannot have so many rows with few keys, the batch has them in total.
  void many_rows() {
    small_heads(choices_.pick({1, 2}), 16);
    if (allows_many_rows_for_few_keys(contract_) && contract_.max_q_len > 65536) {
      short_requests(beside_a_long_one(few_), 8, 100);
      needs_more_rows_than_keys = true;
      return set_one(65536 + past_, draw_length(choices_, call_, 40));
    }
    const int rows = std::min({choices_.between(17, 64), contract_.max_q_len, contract_.max_kv_len});
    set_batch(contract_, (65536 + past_) / rows + 1, call_);
    for (Request& request : call_.requests) request.q_len = request.kv_len = rows;
  }

  Choices& choices_;
  const Contract& contract_;
  Call& call_;
  int past_;
  int few_;

 public:
  bool needs_more_rows_than_keys = false;
};

}  // namespace

bool allows_many_rows_for_few_keys(const Contract& contract) {
  const Features always = contract.always;
  return !contract.lengths.has(LengthRule::q_within_kv) && !contract.lengths.has(LengthRule::q_equals_kv) &&
         !always.has(Feature::append) &&
         (!always.has(Feature::causal) || always.has(Feature::top_left) ||
          contract.has(Feature::rows_without_keys));
}

void finish_extreme_call(Choices& choices, Contract contract, bool has_more_rows_than_keys, Call& call) {
  using enum Feature;
  if (has_more_rows_than_keys) {
    // With any of these options, the contract's rules would cut the rows down to the keys.
    const Features hide_keys =
        contract.has(rows_without_keys) ? Features{} : kPositionalFeatures | Features{causal};
    const Features kept = contract.always | Features{temperature, alibi, top_left};
    contract.features = consistent(contract.features - ((hide_keys | Features{append, tree}) - kept));
  }
  apply_limits(contract, call);
  draw_all_but_shape(choices, contract, call);
  conform_pairs(call, contract);
  drop_oversized_layouts(call, contract);
  // Each request needs a page, or a whole multiple of rows and keys, so there may be no room for so many.
  while ((call.placement.paging || contract.has_length_multiples()) && call.requests.size() > 1 &&
         (!is_valid({{call}}) || violation(contract, {{call}}))) {
    call.requests.resize(call.requests.size() / 2);
    if (!call.placement.paging) continue;
    remove_feature(call, Feature::permuted_pages);
    compact_pages(call, 0);
  }
  choices.forced = {};
}

Call draw_extreme_call(Choices& choices, Contract contract, std::int64_t number) {
  using enum Feature;
  // These calls are too few to meet every option by chance. So two in three turn on every option that depends
  // on a position or a head, and leave the number of splits to the subject.
  if (number % 3 != 0) {
    choices.forced = {temperature, sinks, alibi};
    contract.features.set(splits, false);
  }
  Call call;
  draw_configuration(choices, contract, call);
  ExtremeShape shape(choices, contract, call);
  shape.draw(static_cast<Extreme>(number % kExtremes));
  finish_extreme_call(choices, contract, shape.needs_more_rows_than_keys, call);
  return call;
}

}  // namespace attnfuzz::attention
