#include "problem/attention/describe.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "problem/attention/features_used.hpp"
#include "problem/attention/stages.hpp"
#include "support/words.hpp"

namespace attnfuzz {
namespace {

using Words = std::vector<std::string>;

/// A description leaves out page ids below this.
constexpr int kLargePageId = 1 << 15;

std::string lengths(const Call& call, int Request::* length) {
  constexpr std::size_t kShown = 6;
  Words words;
  for (std::size_t i = 0; i < std::min(call.requests.size(), kShown); ++i)
    words.push_back(std::to_string(call.requests[i].*length));
  if (call.requests.size() > kShown) words.emplace_back("...");
  return fmt::format("{}", fmt::join(words, "/"));
}

std::string describe_heads(const Heads& heads) {
  std::string text = heads.group() == 1 ? counted(heads.q, "head")
                                        : fmt::format("{} query and {} KV heads", with_commas(heads.q),
                                                      with_commas(heads.kv));
  text += fmt::format(" of {}", heads.qk_size);
  return heads.v_size == heads.qk_size ? text : fmt::format("{} (V {})", text, heads.v_size);
}

std::string describe_mask(const Mask& mask, Dtype of_q) {
  const bool additive = mask.type != MaskType::boolean;
  Words details;
  if (mask.pattern != MaskPattern::none) details.emplace_back(name_of(mask.pattern));
  if (mask.empty_rows) details.emplace_back("empty rows");
  if (additive && mask.hidden != Hidden::minus_infinity)
    details.push_back(fmt::format("{} for hidden", name_of(mask.hidden)));
  if (additive && mask.bias != 0) details.emplace_back("with bias");
  if (!mask.broadcast.empty())
    details.push_back(fmt::format("{} over {}", name_of(mask.broadcasting), mask.broadcast.text()));
  const std::string text = fmt::format("{} mask", additive ? name_of(mask.dtype(of_q)) : "bool");
  return details.empty() ? text : fmt::format("{} ({})", text, fmt::join(details, "; "));
}

std::string describe_tree(const Call& call) {
  constexpr int kShown = 12;
  const auto longest = std::ranges::max_element(call.requests, {}, &Request::q_len);
  if (longest == call.requests.end() || longest->q_len == 0) return "tree";
  Words parents;
  for (int node = 0; node < std::min(longest->q_len, kShown); ++node)
    parents.push_back(std::to_string(parent_in_tree(*call.mask, longest->sequence, node)));
  return fmt::format("tree (parents {}{})", fmt::join(parents, " "), longest->q_len > kShown ? " ..." : "");
}

void add_storage(const Call& call, Words& words) {
  if (call.v_in_k) words.emplace_back("V inside K");
  if (!call.fp8) return;
  words.push_back(fmt::format("{} {}K and V", name_of(call.fp8->dtype), call.fp8->with_q ? "Q, " : ""));
  const Features used = features_used(call);
  if (used.has(Feature::descale))
    words.emplace_back(used.has(Feature::descale_per_head) ? "descales per head" : "descales");
  if (used.has(Feature::descale_per_request)) words.back() += " that differ by request";
}

void add_options(const Call& call, Words& words) {
  const Options& options = call.options;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if (!option.is_on(options)) return;
    const T& value = options.*option.member;
    if constexpr (std::is_arithmetic_v<T>) {
      words.push_back(fmt::format(fmt::runtime(option.text), value));
    } else if constexpr (requires { *value; }) {
      words.push_back(fmt::format(fmt::runtime(option.text), *value));
    } else {
      words.emplace_back(option.text);
    }
  });
  if (!call.slopes.empty()) words.emplace_back("ALiBi");
  if (call.has_request_slopes()) words.emplace_back("ALiBi per request");
  if (call.mask)
    words.push_back(call.has_tree() ? describe_tree(call) : describe_mask(*call.mask, call.dtype));
  if (call.append) words.emplace_back("appending");
  if (call.values.scores != ScorePattern::normal)
    words.push_back(fmt::format("{} scores", name_of(call.values.scores)));
  if (call.values.v != ValuePattern::normal) words.push_back(fmt::format("{} V", name_of(call.values.v)));
}

void add_placement(const Call& call, Words& words) {
  const Placement& placement = call.placement;
  const Features used = features_used(call);
  if (const auto& paging = placement.paging) {
    const char* order = used.has(Feature::shared_pages)     ? "shared "
                        : used.has(Feature::permuted_pages) ? "permuted "
                                                            : "";
    words.push_back(fmt::format("{}pages of {}", order, paging->page_size));
    if (paging->padding != TablePadding::spare_page)
      words.push_back(fmt::format("{} table padding", name_of(paging->padding)));
    if (paging->expired != Expired::kept)
      words.emplace_back(paging->expired == Expired::reused ? "expired pages reused"
                                                            : "padding for expired pages");
    if (const std::vector<std::int32_t> ids = sorted_pages(call); !ids.empty() && ids.back() >= kLargePageId)
      words.push_back("page ids up to " + with_commas(ids.back()));
    if (paging->table_pad > 0) words.emplace_back("strided table");
  }
  if (placement.spare_keys > 0) words.push_back(counted(placement.spare_keys, "spare key"));
  if (placement.spare_tokens > 0)
    words.push_back(counted(placement.spare_tokens, "token") + " past cu_seqlens");
  if (placement.unused_rows > 0) words.push_back(counted(placement.unused_rows, "row") + " past seqused_q");
  if (placement.cache) words.push_back(fmt::format("cache {}", name_of(*placement.cache)));
  if (placement.fused_kv) words.emplace_back("fused K and V");
  if (call.broadcast_kv) words.emplace_back("broadcast K and V");
  for (const Tensor tensor : tensors_of(call)) {
    if (layout_of(placement, tensor) != Layout{}) words.push_back(fmt::format("strided {}", name_of(tensor)));
  }
  if (used.has(Feature::far_offsets)) words.emplace_back("far offsets");
  if (placement.unused != Filler::loud)
    words.push_back(fmt::format("{} in unused memory", name_of(placement.unused)));
  if (placement.with_lse) words.emplace_back("with LSE");
  if (placement.splits > 0) words.push_back(counted(placement.splits, "split"));
  if (placement.launch == Launch::stream) words.emplace_back("own stream");
  if (placement.launch == Launch::graph) words.emplace_back("graph replay");
}

}  // namespace

std::string describe(const Call& call) {
  Words words{counted(std::ssize(call.requests), "request")};
  if (!call.requests.empty()) {
    words.push_back("q_len " + lengths(call, &Request::q_len));
    words.push_back("kv_len " + lengths(call, &Request::kv_len));
  }
  words.push_back(describe_heads(call.heads));
  words.emplace_back(name_of(call.dtype));
  add_storage(call, words);
  describe_stages(call, words);
  add_options(call, words);
  add_placement(call, words);
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string describe(const Mismatch& mismatch, const Call& call, bool unwritten) {
  const bool has_request = call.requests.size() > 1 && mismatch.output != Output::dsinks;
  return (mismatch.output > Output::lse ? fmt::format("{}, ", symbol_of(mismatch.output)) : "") +
         (has_request ? fmt::format("request {}, ", mismatch.request) : "") +
         describe(mismatch, "row", unwritten);
}

std::string describe(const UnjudgedRequest& unjudged, const Call& call) {
  const char* reason =
      2 * unjudged.unbounded > unjudged.not_judged
          ? "its rows read a NaN or an infinity, or numbers so large that a correct kernel could overflow"
          : "rounding errors in this arithmetic can exceed the values themselves, so zeros would pass";
  return fmt::format("{}% of the output{} could not be judged, because {}",
                     100 * unjudged.not_judged / unjudged.elements,
                     call.requests.size() > 1 ? fmt::format(" of request {}", unjudged.request) : "", reason);
}

}  // namespace attnfuzz
