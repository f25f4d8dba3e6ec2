#include "problem/attention/stages.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "problem/attention/validate.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz {
namespace {

void validate_lists(const Call& call, const std::string& path) {
  const KeyLists& lists = *call.lists;
  check_range(path, ".width", lists.width, 1, limits::kListWidth);
  check_range(path, ".block_rows", lists.block.rows, 1, limits::kListBlock);
  check_range(path, ".block_keys", lists.block.keys, 1, limits::kListBlock);
  const Extents extents = extents_of(call);
  if (gathered_elements(call) > limits::kElements ||
      saturating_product({extents.batch, extents.max_q_len + call.placement.unused_rows, lists.width}) >
          limits::kElements / 4)
    refuse(path,
           fmt::format("the listed keys of all rows are past the limit of {} elements", limits::kElements));
  const auto& paging = call.placement.paging;
  if (paging && std::int64_t{paging->pool_pages} * paging->page_size >= limits::kHugeIndex)
    refuse(path, "cannot name every slot of the pool with a 32-bit index");
}

std::string lists_text(const KeyLists& lists) {
  std::vector<std::string> details;
  if (lists.has_blocks())
    details.push_back(fmt::format("blocks of {} by {}", lists.block.rows, lists.block.keys));
  if (lists.gaps != Gaps::none) details.push_back(fmt::format("{} gaps", name_of(lists.gaps)));
  if (lists.invalid != InvalidEntry::minus_one)
    details.push_back(fmt::format("{} for invalid", name_of(lists.invalid)));
  if (lists.lengths != ListLengths::none)
    details.emplace_back(lists.lengths == ListLengths::per_row ? "a length for each row"
                                                               : "a length for each request");
  if (!lists.sorted) details.emplace_back("unsorted");
  if (lists.repeats) details.emplace_back("repeats");
  if (lists.empty_rows) details.emplace_back("empty rows");
  const std::string text = "lists of " + with_commas(lists.width);
  return details.empty() ? text : fmt::format("{} ({})", text, fmt::join(details, "; "));
}

}  // namespace

Features stage_features(const Call& call) {
  using enum Feature;
  Features used;
  if (const auto& lists = call.lists) {
    used.set(key_lists);
    // A list without a length may always end in invalid entries.
    used.set(list_gaps, lists->gaps > (lists->lengths == ListLengths::none ? Gaps::trailing : Gaps::none));
    used.set(unsorted_lists, !lists->sorted);
    used.set(list_repeats, lists->repeats);
    used.set(topk_length, lists->lengths != ListLengths::none);
    used.set(topk_length_per_row, lists->lengths == ListLengths::per_row);
    used.set(block_lists, lists->has_blocks());
  }
  used.set(max_logits, call.placement.with_max_logits);
  used.set(scaled_kv, call.scaled.has_value());
  used.set(rotary, call.rotary.has_value());
  used.set(rotary_interleaved, call.rotary && call.rotary->interleaved);
  used.set(partial_rotary, call.rotary && call.rotary->size < call.heads.qk_size);
  used.set(cache_batch_idx, call.placement.spare_requests > 0);
  used.set(cache_leftpad, call.placement.left_pad > 0);
  return used;
}

void describe_stages(const Call& call, std::vector<std::string>& words) {
  if (call.scaled) words.push_back(text_of(call.scaled->format) + " K and V");
  if (call.lists) words.push_back(lists_text(*call.lists));
  if (const auto& rotary = call.rotary) {
    words.push_back(fmt::format("{} rotary on {} columns{}",
                                rotary->interleaved ? "interleaved" : "half-split", rotary->size,
                                rotary->angles == Angles::any ? " with any angles" : ""));
  }
  const Placement& placement = call.placement;
  if (placement.spare_requests > 0) words.emplace_back("cache_batch_idx");
  if (placement.left_pad > 0) words.push_back(fmt::format("cache_leftpad up to {}", placement.left_pad));
  if (placement.with_max_logits) words.emplace_back("with max_logits");
}

std::string misfit(const Call& call, const ScaledFormat& format) {
  for (const auto& [field, size] : {std::pair{"qk_size", call.heads.qk_size},
                                    {"v_size", call.v_in_k ? call.heads.qk_size : call.heads.v_size}}) {
    if (const std::string why = ScaledRows::misfit(format, size); !why.empty())
      return fmt::format(".compute.heads.{}: {}", field, why);
  }
  const auto& paging = call.placement.paging;
  if (format.place == ScalePlace::interleaved && (!paging || paging->page_size % 4 != 0 || call.v_in_k))
    return ".placement.paging: interleaved scales need pages of a multiple of 4 slots, and a V of its own";
  if (format.place == ScalePlace::page_end && !paging)
    return ".placement.paging: scales at a page's end need pages";
  return "";
}

void validate_stages(const Call& call, const std::string& path) {
  const Placement& placement = call.placement;
  if (call.lists) validate_lists(call, path + ".compute.lists");
  if (placement.with_max_logits && !call.lists) refuse(path + ".placement.with_max_logits", "needs lists");
  if (const auto& rotary = call.rotary) {
    if (!call.append) refuse(path + ".compute.rotary", "needs append");
    check_range(path, ".compute.rotary.size", rotary->size, 2, call.heads.qk_size);
    if (rotary->size % 2 != 0) refuse(path + ".compute.rotary.size", "must be even");
  }
  check_range(path, ".placement.left_pad", placement.left_pad, 0, limits::kLength);
  check_range(path, ".placement.spare_requests", placement.spare_requests, 0, limits::kRequests);
  if ((placement.left_pad > 0 || placement.spare_requests > 0) && placement.form == Form::thd)
    refuse(path + ".placement.form", "must be dense for left_pad and spare_requests");
  if (!call.scaled) return;
  const ScaledFormat& format = call.scaled->format;
  if (const std::string why = misfit(call, format); !why.empty()) throw Error(path + why);
  for (const auto& [field, descale] :
       {std::pair{"k_descale", call.scaled->k_descale}, {"v_descale", call.scaled->v_descale}}) {
    const bool is_in_range = descale >= 1 / limits::kDescale && descale <= limits::kDescale;
    if (format.has_descale ? !is_in_range : descale != 1)
      refuse(path + ".compute.scaled." + field,
             format.has_descale ? "must be from 2^-20 to 2^20" : "is not part of this format");
  }
  if (call.v_in_k && call.scaled->k_descale != call.scaled->v_descale)
    refuse(path + ".compute.scaled.v_descale", "must be K's, because V is inside K");
  for (const Layout* layout : {&placement.k, &placement.v}) {
    Layout within_pages = *layout;
    within_pages.pad[Axis::page] = within_pages.offset = 0;
    if (format.place == ScalePlace::page_end &&
        (within_pages != Layout{} || placement.fused_kv || placement.cache))
      refuse(path + ".placement",
             "scales at a page's end need the default order, with padding only between pages");
    if (layout->pad[Axis::column] > 0 || (!layout->order.empty() && layout->order.back() != Axis::column) ||
        placement.cache == CacheLayout::vllm_v0)
      refuse(path + ".placement", "the bytes of a scaled row must be contiguous");
  }
}

ScaledRows scaled_rows(const Call& call, Tensor tensor) {
  return {call.scaled->format, tensor == Tensor::k || call.v_in_k ? call.heads.qk_size : call.heads.v_size};
}

int lists_of(const KeyLists& lists, const Request& request) {
  return static_cast<int>(ceil_div(request.q_len, lists.block.rows));
}

KeyList key_list(const Call& call, const Request& request, int index) {
  const std::int64_t first =
      call.options.alignment == Alignment::top_left ? 0 : request.kv_len - request.q_len;
  return key_list(*call.lists, request.sequence, index, request.kv_len,
                  first + std::int64_t{index} * call.lists->block.rows);
}

std::vector<int> listed_keys(const Call& call, const Request& request, int row, const KeyList& list) {
  const KeysSeen seen = keys_seen(call.options, request, row);
  const std::int64_t size = call.lists->block.keys;
  std::vector<int> keys;
  for (const int entry : std::span(list.entries).first(list.length)) {
    for (std::int64_t key = std::max(entry * size, seen.first); key < std::min((entry + 1) * size, seen.end);
         ++key)
      keys.push_back(static_cast<int>(key));
  }
  return keys;
}

std::int64_t most_listed_keys(const Call& call, const Request& request) {
  const KeyLists& lists = *call.lists;
  const std::int64_t named = std::int64_t{lists.width} * std::min(lists.block.keys, request.kv_len);
  return lists.repeats ? named : std::min<std::int64_t>(named, request.kv_len);
}

std::int64_t gathered_elements(const Call& call) {
  std::int64_t keys = 0;
  for (const Request& request : call.requests)
    keys = saturating_sum(keys, saturating_product({request.q_len, most_listed_keys(call, request)}));
  return saturating_product({keys, call.heads.kv, call.heads.qk_size + call.heads.v_size});
}

std::int64_t cache_row_of(const Placement& placement, std::int64_t batch, std::int64_t request) {
  return placement.spare_requests > 0 ? batch + placement.spare_requests - 1 - request : request;
}

int left_pad_of(const Placement& placement, std::int64_t request) {
  return placement.left_pad - static_cast<int>(request * 7 % (placement.left_pad + 1));
}

std::int64_t rotary_position(const Call& call, std::int64_t request, std::int64_t row, bool is_query) {
  const Options& options = call.options;
  const bool advances = !is_query || options.causal || options.window_left >= 0 ||
                        options.window_right >= 0 || options.chunk > 0;
  const Request& own = call.requests[request];
  return left_pad_of(call.placement, request) + own.kv_len - own.q_len + (advances ? row : 0);
}

}  // namespace attnfuzz
