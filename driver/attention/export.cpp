// Exports attention calls under the names, and in the forms, that libraries use.
#include <fmt/format.h>

#include <numeric>

#include "driver/export/exporter.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/case_gen.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::attention {
namespace {

using recording::Archive;
using recording::Array;

constexpr std::int64_t kMostPoolElements = std::int64_t{1} << 27;

/// What nearly every kernel takes.
constexpr const char* kUsualContract = R"({"dtypes": ["bf16"], "head_dims": [64, 128],
  "features": ["causal", "window", "scale", "gqa", "packed"],
  "without": ["empty_requests", "empty_batch", "rows_without_keys"]})";

constexpr const char* kInstructions = R"(# Attention calls to run

Each case holds the inputs of one call. Run your kernel on each, and save its output beside the case as
`case-N.out.npy`, or add it to the case as `out`. Then `attnfuzz judge` on this folder gives one report. Delete any
case that the kernel does not take.

| Tensor | Shape |
|---|---|
| `q`, `out` | [all rows, query heads, head size]; request b has rows `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]` |
| `k`, `v` | [all keys, KV heads, head size], cut by `cu_seqlens_k` |
| `k`, `v` with `block_table` | [pages, page size, KV heads, head size]; request b has `seqused_k[b]` keys |
| `alibi_slopes`, `sinks`, if there | [query heads]; slopes may be [requests, query heads] |
| `lse`, if you have one | [query heads, all rows], in fp32 |

If the option `layout` is `bshd` or `bhsd`, the tensors have those axes instead: batch, tokens, heads and columns. Request
b then has `seqused_q[b]` rows and `seqused_k[b]` keys, and `lse` is [batch, query heads, rows]. An `attn_mask` broadcasts to
[batch, query heads, rows, keys]: true keeps a key, and numbers are added to the scores.

The options are strings, in each case and in `attnfuzz-export.json`. They mean what they do in FlashAttention:
`causal`, `softmax_scale` (1 / sqrt(head size) if absent), `window_size_left`, `window_size_right` and `softcap`. Row i
of a request stands at key `kv_len - q_len + i`, unless `alignment` is `top_left`. attnfuzz's docs/reference/semantics.md has the rest.

The output must have the type of `q`, but may be saved widened to fp32. NumPy has no bf16, so it loads those arrays as
pairs of bytes: `.view(ml_dtypes.bfloat16)` restores them.
)";

/// Further instructions, for a contract that has the feature.
constexpr std::pair<Feature, const char*> kFeatureInstructions[] = {{Feature::chunk, R"(
With `attention_chunk` C, a row at position p sees only keys j with `j // C == p // C`.
)"},
                                                                    {Feature::tree, R"(
A `custom_mask` is flat, as in SGLang and FlashInfer: request b has [its rows, its keys] from `mask_indptr[b]`. True
keeps a key, and the mask replaces the causal test.
)"},
                                                                    {Feature::fp8_kv, R"(
With `kv_dtype`, `k` and `v` are FP8: `e4m3` is `float8_e4m3fn`, and `e5m2` is `float8_e5m2`. So is `q` if there is a
`q_descale`, and the output then has the type in `dtype`. Each means its stored values times `q_descale`, `k_descale` or
`v_descale`, which have one number or one for each KV head. NumPy loads FP8 as single bytes, and `.view` restores it.
)"},
                                                                    {Feature::mla_absorbed, R"(
A case without `v` or `kv` is absorbed MLA: V is the first `head_dim_v` columns of `k`. Without `softmax_scale` its scale
is 1 / sqrt(576), not a model's.
)"},
                                                                    {Feature::cache_layout, R"(
`kv_layout` spells a cache's axes: pages, slots, heads and depth. With a 2 in it, `kv` holds K and then V along that
axis; in `PSH2D` and `PHS2D` they lie end to end in the last. `vllm_v0` has K as [P, H, D / x, S, x] and V as [P, H, D, S].
)"}};

std::string instructions_for(const Contract& contract) {
  std::string text = kInstructions;
  for (const auto& [feature, words] : kFeatureInstructions) text += contract.has(feature) ? words : "";
  return text;
}

/// There is no kernel to probe, so whatever the contract leaves out gets a usual value.
Contract completed(Contract contract) {
  const auto usual = parse_contract(kUsualContract).as<Contract>();
  if (contract == parse_contract("{}").as<Contract>()) contract = usual;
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
  contract.always = contract.always - driver::kOfMemory;
  contract.features = consistent(contract.features - driver::kOfMemory);
  return contract;
}

/// One for each option, form of storage and layout of the cache.
std::vector<Call> plain_calls(const Contract& contract) {
  using enum Feature;
  constexpr Features kOthers{bool_mask, additive_mask, broadcast_mask, descale_per_head, fp8_kv,
                             fp8_qkv,   mla,           mla_absorbed};
  std::vector<Call> calls;
  for (const Feature feature : (contract.features & (kMathFeatures | kOthers)).members())
    calls.push_back(directed_case(contract, feature).calls.front());
  if (!contract.has(cache_layout)) return calls;
  Call call = directed_case(contract, cache_layout).calls.front();
  for (const CacheLayout layout : cache_layouts_for(contract, call)) {
    if (call.placement.cache) call.placement.cache = layout;
    calls.push_back(call);
  }
  return calls;
}

/// Every second case has probes. The others are first the plain ones, then any.
Call draw_exported(const Contract& contract, std::span<const Call> plain, std::uint64_t seed,
                   std::int64_t index) {
  const bool probes = index % 2 == 0;
  if (!probes && index / 2 < std::ssize(plain)) return plain[index / 2];
  RandomChoices choices(random_for(seed, index));
  constexpr int kTries = 1000;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    Call call = draw_small_call(choices, contract, Size::medium);
    if (call.placement.paging) compact_pages(call, 1);
    const auto has_work = [](const Request& request) { return request.q_len > 0 && request.kv_len > 0; };
    const std::int64_t slots = call.placement.paging ? std::int64_t{call.placement.paging->pool_pages} *
                                                           call.placement.paging->page_size
                                                     : 0;
    if (std::ranges::none_of(call.requests, has_work) || work_of(call) > contract.max_work ||
        slots * call.heads.kv * std::max(call.heads.qk_size, call.heads.v_size) > kMostPoolElements)
      continue;
    if (!probes || call.values.v == ValuePattern::probe) return call;
  }
  throw Error("the contract leaves no case that is small enough; see its max_work and page_sizes");
}

/// Whether V follows K in the last axis.
bool is_side_by_side(CacheLayout layout) {
  return layout == CacheLayout::psh_kv_d || layout == CacheLayout::phs_kv_d;
}

/// The layout in which the cache is written. A contract's layout for K and V together cannot hold a V that is
/// part of K, nor on an axis of 2 one of another size; their common order of axes is then all that is left.
CacheLayout written_layout(const Call& call) {
  const CacheLayout layout = call.placement.cache.value_or(CacheLayout::pshd);
  if (!is_fused(layout) ||
      (!call.v_in_k && (is_side_by_side(layout) || call.heads.qk_size == call.heads.v_size)))
    return layout;
  return layout == CacheLayout::p_kv_hsd || layout == CacheLayout::phs_kv_d ? CacheLayout::phsd
                                                                            : CacheLayout::pshd;
}

/// Joins the entries along `axis` of two packed arrays.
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

/// Rearranges a cache of [pages, slots, heads, depth]. The axis that holds K and V gets one entry.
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
  if (call.v_in_k || (is_fused(written_layout(call)) && call.heads.v_size != call.heads.qk_size))
    put("head_dim_v", std::to_string(call.heads.v_size));
  return entries;
}

/// The same call with separate, plainly laid out tensors. Page 0 is spare, and every descale is explicit.
Call plainly_placed(Call call) {
  const Placement drawn = call.placement;
  call.placement = {.paging = drawn.paging,
                    .unused = drawn.unused == Filler::loud ? Filler::loud : Filler::nan,
                    .form = drawn.form};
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
    if (array.name == unused_lengths) continue;
    if (array.name == "cu_seqlens_q" && !packed) {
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

}  // namespace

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
