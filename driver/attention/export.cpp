// Exports attention calls with the tensor names and layouts that attention libraries use.
#include "driver/attention/export.hpp"

#include <fmt/format.h>

#include <numeric>

#include "problem/attention/shapes.hpp"
#include "problem/attention/stages.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/case_gen.hpp"
#include "recording/attention/metadata.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::attention {
namespace {

using recording::Archive;
using recording::Array;

constexpr std::int64_t kMostPoolElements = std::int64_t{1} << 27;

/// The default contract, which nearly every kernel supports.
constexpr const char* kUsualContract = R"({"dtypes": ["bf16"], "head_dims": [64, 128],
  "features": ["causal", "window", "scale", "gqa", "packed"],
  "without": ["empty_requests", "empty_batch", "rows_without_keys"]})";

constexpr const char* kInstructions = R"(| Tensor | Shape |
|---|---|
| `q`, `out` | [all rows, query heads, head size]; request b starts at row `cu_seqlens_q[b]` |
| `k`, `v` | [all keys, KV heads, head size]; `cu_seqlens_k` gives each request's keys in the same way |
| `k`, `v` with `block_table` | [pages, page size, KV heads, head size]; request b has `seqused_k[b]` keys |
| `alibi_slopes`, `sinks` (optional) | [query heads]; the slopes may also be [requests, query heads] |
| `lse`, if your kernel returns it | [query heads, all rows], in fp32 |

If the option `layout` is `bshd` or `bhsd`, the tensors are padded, and the letters give the order of their
axes: batch, sequence, heads and head dimension. Request b then has `seqused_q[b]` rows and `seqused_k[b]`
keys, and `lse` is [batch, query heads, rows]. An `attn_mask` broadcasts to [batch, query heads, rows, keys].
A boolean mask is true for each key that a row sees, and a floating-point mask is added to the scores.

Your kernel's output must have the type of `q`. The options `causal`, `softmax_scale` (1 / sqrt(head size) if
absent), `window_size_left`, `window_size_right` and `softcap` mean the same as in FlashAttention. Row i of a
request is at position `kv_len - q_len + i`, unless `alignment` is `top_left`. attnfuzz's
docs/reference/semantics.md defines the other options.
)";

/// Each of these paragraphs is added to the instructions if the contract has its feature.
constexpr std::pair<Feature, const char*> kFeatureInstructions[] = {{Feature::chunk, R"(
If `attention_chunk` is C, a row at position p sees only keys j with `j // C == p // C`.
)"},
                                                                    {Feature::tree, R"(
A `custom_mask` is flattened, as in SGLang and FlashInfer: request b has a [rows, keys] matrix that starts at
`mask_indptr[b]`. It is true for each key that a row sees, and it replaces the causal mask.
)"},
                                                                    {Feature::fp8_kv, R"(
If a case has `kv_dtype`, `k` and `v` are FP8: `e4m3` is `float8_e4m3fn`, and `e5m2` is `float8_e5m2`. If it
has `q_descale`, `q` is FP8 too, and `dtype` gives the type of the output. Multiply the stored values by
`q_descale`, `k_descale` or `v_descale`, which hold one number or one for each KV head. NumPy loads FP8 as
single bytes, so call `.view` on it too.
)"},
                                                                    {Feature::mla_absorbed, R"(
A case without `v` or `kv` is absorbed MLA, where V is the first `head_dim_v` columns of `k`. If it has no
`softmax_scale`, the scale is 1 / sqrt(576), and not the one that a model would use.
)"},
                                                                    {Feature::cache_layout, R"(
`kv_layout` gives the order of the cache's axes: pages (P), slots (S), heads (H) and head dimension (D). If it
has a 2, `kv` holds K and then V along that axis, except that `PSH2D` and `PHS2D` concatenate them along the
last axis. In `vllm_v0`, K is [P, H, D / x, S, x] and V is [P, H, D, S].
)"},
                                                                    {Feature::descale_per_request, R"(
A descale with two axes is [requests, 1 or KV heads].
)"},
                                                                    {Feature::key_lists, R"(
`indices` has a list of keys for each row, which all heads share. A row sees only those keys, and a key counts
as often as it is listed. An entry is a slot of `k`: a token of a packed or padded `k`, or page * page size +
offset. -1 is skipped, and so is any entry out of range if `skipped_indices` is `any`. With `topk_length`,
only that many leading entries of a list count. Masks apply to a key's position in its request. If
`sinks_in_lse` is false, `lse` leaves out the sink. You may also save `max_logits`, with the shape of `lse`.
)"},
                                                                    {Feature::block_lists, R"(
With `block_rows` and `block_keys`, `indices` is [requests, lists, width]. Each list is for that many
consecutive rows, and entry j names the request's keys from `j * block_keys` up to the next such block.
)"},
                                                                    {Feature::scaled_kv, R"(
If a case has `kv_format`, `k` and `v` hold the bytes of that format's rows, with their scales inside or in
`k_scales` and `v_scales`. `k_descale` and `v_descale` multiply the whole tensor. attnfuzz's
docs/reference/scaled-caches.md defines the formats.
)"},
                                                                    {Feature::rotary, R"(
A case with `k_new` and `v_new` is a call of flash_attn_with_kvcache, which rotates `q` and `k_new` with
`rotary_cos` and `rotary_sin`. It has a new key for each row, and `cache_seqlens` does not count those. `k`
and `v` are the cache before the call. attnfuzz's docs/reference/kv-cache.md gives the positions.
)"},
                                                                    {Feature::cache_batch_idx, R"(
With `cache_batch_idx`, request b has its keys and values in entry `cache_batch_idx[b]` of `k` and `v`.
)"},
                                                                    {Feature::cache_leftpad, R"(
With `cache_leftpad`, a request's first key is in that slot, and `cache_seqlens` counts the slots before it.
)"}};

bool is_side_by_side(CacheLayout layout) {
  return layout == CacheLayout::psh_kv_d || layout == CacheLayout::phs_kv_d;
}

/// Returns the layout of separate tensors with the same order of axes.
CacheLayout separate_layout(CacheLayout layout) {
  if (!is_fused(layout)) return layout;
  return layout == CacheLayout::p_kv_hsd || layout == CacheLayout::phs_kv_d ? CacheLayout::phsd
                                                                            : CacheLayout::pshd;
}

/// Returns the layout in which the cache is written. A fused layout cannot hold a V that is part of K, and an
/// axis of 2 cannot hold K and V of different sizes. Those get separate tensors with the same order of axes.
CacheLayout written_layout(const Call& call) {
  const CacheLayout layout = call.placement.cache.value_or(CacheLayout::pshd);
  if (!is_fused(layout) ||
      (!call.v_in_k && (is_side_by_side(layout) || call.heads.qk_size == call.heads.v_size)))
    return layout;
  return separate_layout(layout);
}

Array concatenated(const Array& a, const Array& b, int axis) {
  recording::Shape shape = a.shape;
  shape[axis] += b.shape[axis];
  const std::int64_t runs =
      std::reduce(shape.begin(), shape.begin() + axis, std::int64_t{1}, std::multiplies());
  std::string bytes;
  for (std::int64_t run = 0; run < runs; ++run) {
    for (const Array* part : {&a, &b}) {
      const std::int64_t size = part->count() / runs * part->storage.bytes;
      bytes.append(reinterpret_cast<const char*>(part->bytes().data()) + run * size, size);
    }
  }
  return {"kv", a.storage, shape, recording::copy_of(bytes)};
}

/// Transposes a cache of [pages, slots, heads, depth] into `layout`. The K/V axis, if any, gets size 1.
Array in_layout(Array cache, CacheLayout layout, bool of_v) {
  std::vector<int> order;
  if (layout == CacheLayout::vllm_v0 && !of_v) {
    cache = cache.with_last_axis(std::gcd(cache.shape.back(), 16 / cache.storage.bytes));
    order = {0, 2, 3, 1, 4};
  } else {
    cache = cache.with_new_axis(0);
    const std::array axes{Axis::kv, Axis::page, Axis::token, Axis::head, Axis::column};
    for (const Axis axis : order_of(layout, of_v)) {
      if (axis != Axis::kv || !is_side_by_side(layout))
        order.push_back(static_cast<int>(std::ranges::find(axes, axis) - axes.begin()));
    }
  }
  Array moved = cache;
  moved.shape.clear();
  moved.strides.clear();
  for (const int axis : order) {
    moved.shape.push_back(cache.shape[axis]);
    moved.strides.push_back(cache.strides[axis]);
  }
  return moved.packed();
}

Array integers(const char* name, std::span<const std::int32_t> values) {
  return {name,
          recording::Storage::named("int32"),
          {std::ssize(values)},
          recording::copy_of({reinterpret_cast<const char*>(values.data()), values.size_bytes()})};
}

/// A tree's mask is written flat, as SGLang and FlashInfer take it.
void add_tree(const Call& call, const Array& mask, Archive& archive) {
  std::string seen;
  std::vector<std::int32_t> offsets{0};
  for (std::int64_t b = 0; b < std::ssize(call.requests); ++b) {
    for (int row = 0; row < call.requests[b].q_len; ++row)
      seen.append(reinterpret_cast<const char*>(mask.at(0, b).at(1, row).bytes().data()),
                  call.requests[b].kv_len);
    offsets.push_back(static_cast<std::int32_t>(seen.size()));
  }
  archive.arrays.emplace_back("custom_mask", mask.storage, recording::Shape{std::ssize(seen)},
                              recording::copy_of(seen));
  archive.arrays.push_back(integers("mask_indptr", offsets));
}

std::vector<recording::Entry> metadata_of(const Call& call, const Contract& contract) {
  auto entries =
      recording::metadata_of({call.heads, call.options, contract.conventions, contract.arithmetic});
  const auto put = [&](const char* key, std::string_view value) {
    entries.push_back({key, std::string(value)});
  };
  const Placement& placement = call.placement;
  put("dtype", name_of(call.dtype));
  put("layout", name_of(placement.form));
  put("kv_layout", placement.cache    ? name_of(written_layout(call))
                   : placement.paging ? "pshd"
                                      : name_of(placement.form));
  if (call.mask) put("masked_rows", "zero");
  if (call.fp8) put("kv_dtype", name_of(call.fp8->dtype));
  if (call.v_in_k || call.scaled ||
      (is_fused(written_layout(call)) && call.heads.v_size != call.heads.qk_size))
    put("head_dim_v", std::to_string(call.heads.v_size));
  if (call.scaled) put("kv_format", text_of(call.scaled->format));
  if (call.rotary) {
    put("rotary_interleaved", call.rotary->interleaved ? "true" : "false");
    put("cache_state", "before");
  }
  if (!call.lists) return entries;
  put("lse_layout", placement.form == Form::thd ? "ht" : "bhs");
  put("skipped_indices", call.lists->invalid == InvalidEntry::minus_one ? "minus_one" : "any");
  if (call.lists->has_blocks()) {
    put("block_rows", std::to_string(call.lists->block.rows));
    put("block_keys", std::to_string(call.lists->block.keys));
  } else if (placement.paging || placement.form == Form::thd) {
    put("index_kind", "slots");
  }
  if (contract.conventions.sinks_in_lse && !call.options.sinks.empty()) put("sinks_in_lse", "true");
  return entries;
}

/// FlashAttention's lengths count the left pad, but not the new keys.
Array cache_seqlens_of(const Call& call) {
  std::vector<std::int32_t> lengths;
  lengths.reserve(call.requests.size());
  for (const Request& request : call.requests) {
    lengths.push_back(left_pad_of(call.placement, std::ssize(lengths)) + request.kv_len -
                      (call.append ? request.q_len : 0));
  }
  return integers("cache_seqlens", lengths);
}

/// The scales are never fused, and have the order of axes of their codes.
Array exported_scales(Array scales, const Call& call) {
  scales.name += "s";
  if (!call.placement.cache) return scales;
  return in_layout(scales, separate_layout(written_layout(call)), false);
}

/// Only a rotation makes the new keys matter to the output, so other calls have them in the cache already.
Call without_plain_append(Call call) {
  if (call.rotary) return call;
  call.append = false;
  call.placement.k_new = call.placement.v_new = {};
  return call;
}

}  // namespace

std::string instructions_for(const Contract& contract) {
  std::string text = kInstructions;
  for (const auto& [feature, words] : kFeatureInstructions) text += contract.has(feature) ? words : "";
  return text;
}

Contract completed(Contract contract) {
  const auto usual = parse_contract(kUsualContract).as<Contract>();
  if (contract.unstated.has(Probed::dtypes)) contract.dtypes = usual.dtypes;
  if (contract.unstated.has(Probed::head_dims)) contract.head_dims = usual.head_dims;
  if (contract.unstated.has(Probed::page_sizes)) contract.page_sizes.listed = {16};
  if (contract.unstated.has(Probed::features)) {
    const Features implied =
        contract.has(Feature::cache_layout) ? Features{Feature::cache_layout, Feature::paged} : Features{};
    contract.features = ((usual.features - contract.not_probed) - (kExpectedFeatures - contract.features)) |
                        contract.always | implied;
  }
  contract.unstated = {};
  contract.always = contract.always - driver::kNotExportable;
  const Features for_rotary = contract.has(Feature::rotary) ? Features{Feature::append} : Features{};
  contract.features = consistent(contract.features - (driver::kNotExportable - for_rotary));
  for (const ScaledFormat& format : contract.scaled_formats) {
    if (contract.has(Feature::scaled_kv) &&
        std::ranges::count(kNamedFormats, format, &NamedFormat::format) == 0)
      throw Error("\"scaled_formats\": a file can state only a format with a name, and not " +
                  text_of(format));
  }
  return contract;
}

std::vector<Call> plain_calls(const Contract& contract) {
  using enum Feature;
  constexpr Features kOthers{bool_mask, additive_mask, broadcast_mask, descale_per_head,   fp8_kv,
                             fp8_qkv,   mla,           mla_absorbed,   descale_per_request};
  std::vector<Call> calls;
  for (const Feature feature : (contract.features & (kMathFeatures | kOthers | kStageFeatures)).members())
    calls.push_back(directed_case(contract, feature).calls.front());
  if (!contract.has(cache_layout)) return calls;
  Call call = directed_case(contract, cache_layout).calls.front();
  for (const CacheLayout layout : cache_layouts_for(contract, call)) {
    if (call.placement.cache) call.placement.cache = layout;
    calls.push_back(call);
  }
  return calls;
}

Call draw_exported(const Contract& contract, std::span<const Call> plain, std::uint64_t seed,
                   std::int64_t index) {
  const bool probes = index % 2 == 0;
  if (!probes && index / 2 < std::ssize(plain)) return without_plain_append(plain[index / 2]);
  RandomChoices choices(random_for(seed, index));
  constexpr int kTries = 1000;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    Call call = without_plain_append(draw_small_call(choices, contract, Size::medium));
    if (call.placement.paging) compact_pages(call, 1);
    const auto has_work = [](const Request& request) { return request.q_len > 0 && request.kv_len > 0; };
    const std::int64_t slots = call.placement.paging ? std::int64_t{call.placement.paging->pool_pages} *
                                                           call.placement.paging->page_size
                                                     : 0;
    if (std::ranges::none_of(call.requests, has_work) || work_of(call) > contract.max_work ||
        slots * call.heads.kv * std::max(call.heads.qk_size, call.heads.v_size) > kMostPoolElements)
      continue;
    // A list seldom names the few keys that a probe shows, so a sparse call never has probe values.
    if (!probes || call.lists || call.values.v == ValuePattern::probe) return call;
  }
  throw Error("the contract leaves no case that is small enough; see its max_work and page_sizes");
}

Array with_zero_padding(const Array& q, const Call& call) {
  const std::int64_t width = q.shape.back() * q.storage.bytes;
  std::string bytes(reinterpret_cast<const char*>(q.bytes().data()), q.count() * q.storage.bytes);
  for (std::int64_t row = 0; row * width < std::ssize(bytes); ++row) {
    const std::int64_t token =
        call.placement.form == Form::bshd ? row / q.shape[2] % q.shape[1] : row % q.shape[2];
    if (token >= call.requests[row / (q.shape[1] * q.shape[2])].q_len)
      std::fill_n(&bytes[row * width], width, 0);
  }
  return {q.name, q.storage, q.shape, recording::copy_of(bytes)};
}

Call plainly_placed(Call call) {
  const Placement drawn = call.placement;
  call.placement = {.paging = drawn.paging,
                    .unused = drawn.unused == Filler::loud ? Filler::loud : Filler::nan,
                    .form = drawn.form,
                    .spare_requests = drawn.spare_requests,
                    .left_pad = drawn.left_pad};
  if (auto& paging = call.placement.paging) {
    paging->expired = Expired::kept;
    if (paging->padding == TablePadding::huge) paging->padding = TablePadding::minus_one;
    compact_pages(call, 1);
  }
  if (call.mask) call.mask->broadcasting = Broadcasting::size_one;
  for (std::size_t i = call.fp8 && call.fp8->with_q ? 0 : 1; call.fp8 && i < kDescales.size(); ++i) {
    if (((*call.fp8).*kDescales.at(i)).empty()) (*call.fp8).*kDescales.at(i) = {1};
  }
  return call;
}

Archive archive_of(const Call& call, const Contract& contract) {
  const Archive placed = driver::placed_inputs(Case{{plainly_placed(call)}}, contract);
  const bool packed = call.placement.form == Form::thd;
  const std::string unused_lengths = packed && !call.placement.paging ? "seqused_k" : "cu_seqlens_k";
  const CacheLayout layout = written_layout(call);
  Archive archive{.metadata = metadata_of(call, contract)};
  for (Array array : placed.arrays) {
    if (array.name == "seqused_k" && (call.append || call.placement.left_pad > 0))
      array = cache_seqlens_of(call);
    if (array.name == unused_lengths) continue;
    if (array.name == "k_scale" || array.name == "v_scale") {
      array = exported_scales(array, call);
    } else if (array.name.ends_with("_descale") && call.fp8 && call.fp8->per_request) {
      array = array.with_last_axis(array.count() / std::ssize(call.requests));
    } else if ((array.name == "q" || array.name.ends_with("_new")) && !packed) {
      array = with_zero_padding(array, call);
    } else if (array.name == "cu_seqlens_q" && !packed) {
      std::vector<std::int32_t> rows(call.requests.size());
      std::ranges::transform(call.requests, rows.begin(), &Request::q_len);
      array = integers("seqused_q", rows);
    } else if (array.name == "mask" && call.has_tree()) {
      add_tree(call, array, archive);
      continue;
    } else if (array.name == "mask") {
      array.name = "attn_mask";
    } else if (call.placement.cache && (array.name == "k" || array.name == "v")) {
      array = in_layout(array, layout, array.name == "v");
    }
    if (array.name == "v" && is_fused(layout)) {
      const std::vector<Axis> order = order_of(layout, true);
      archive.arrays.back() = concatenated(
          archive.arrays.back(), array, static_cast<int>(std::ranges::find(order, Axis::kv) - order.begin()));
    } else {
      archive.arrays.push_back(std::move(array));
    }
  }
  return archive;
}

driver::Exporter own_exporter(Contract contract, std::uint64_t seed) {
  contract = completed(std::move(contract));
  auto next = [contract, seed, plain = plain_calls(contract), index = 0]() mutable {
    const Call call = draw_exported(contract, plain, seed, index++);
    return driver::Exported{
        archive_of(call, contract),
        fmt::format("{} scores, {} V", name_of(call.values.scores), name_of(call.values.v))};
  };
  return {contract, instructions_for(contract), next};
}

}  // namespace attnfuzz::attention
