#include <fmt/format.h>

#include <algorithm>

#include "driver/export/export_inputs.hpp"
#include "driver/session.hpp"
#include "harness/worker/interrupt.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/case_gen.hpp"
#include "properties/property.hpp"
#include "recording/folders.hpp"
#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "report/text.hpp"
#include "support/json_writer.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;
using recording::Archive;

constexpr std::int64_t kMostFiles = 100'000;
constexpr std::int64_t kMostPoolElements = std::int64_t{1} << 27;

/// What nearly every kernel takes.
constexpr const char* kUsualContract = R"({"dtypes": ["bf16"], "head_dims": [64, 128],
  "features": ["causal", "window", "scale", "gqa", "packed"],
  "without": ["empty_requests", "empty_batch", "rows_without_keys"]})";

/// A file holds values, not where they lie or how the kernel is called.
constexpr Features kOfMemory{Feature::strides,     Feature::fused_kv, Feature::broadcast_kv,
                             Feature::far_offsets, Feature::stream,   Feature::graph,
                             Feature::splits,      Feature::append,   Feature::empty_batch};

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
of a request stands at key `kv_len - q_len + i`, unless `alignment` is `top_left`. attnfuzz's docs/semantics.md has the rest.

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

Contract contract_for(const Options& options) {
  const Contract usual = parse_contract(kUsualContract);
  Contract contract = usual;
  try {
    if (!options.contract_file.empty()) contract = parse_contract(read_file(options.contract_file));
    if (contract.has(Feature::merge)) throw Error("is for a merge, and only attention calls can be exported");
    if (contract.has(Feature::planner))
      throw Error("is a planner's, and only attention calls can be exported");
  } catch (const Error& error) {
    throw Error(options.contract_file + ": " + error.what());
  }
  // There is no kernel to probe for what the contract leaves out.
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
  contract.always = contract.always - kOfMemory;
  contract.features = consistent(contract.features - kOfMemory);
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

void write_case(const fs::path& stem, ExportFormat format, const Archive& archive) {
  const std::string path = fmt::format("{}.{}", stem.string(), name_of(format));
  if (format != ExportFormat::npy) {
    write_new_file(path, format == ExportFormat::npz ? recording::npz_bytes(archive, true)
                                                     : recording::safetensors_bytes(archive));
    return;
  }
  for (const recording::Array& array : archive.arrays)
    write_new_file(stem / (array.name + ".npy"), recording::npy_bytes(array));
  write_new_file(stem / "metadata.json", recording::metadata_text(archive.metadata));
}

}  // namespace

int export_cases(const Options& options) {
  const fs::path folder = options.paths.front();
  const Contract contract = contract_for(options);
  const std::int64_t count = options.cases.value_or(kDefaultExportedCases);
  if (count > kMostFiles)
    throw Error(fmt::format("--cases is past the limit of {} files", with_commas(kMostFiles)));
  prepare_folder(folder);
  if (!fs::is_empty(folder))
    throw Error(folder.string() + " is not empty; name a new folder, so that nothing is overwritten");

  const std::vector<Call> plain = plain_calls(contract);
  Json cases = Json::array();
  const std::size_t digits = std::max<std::size_t>(std::to_string(count).size(), 3);
  for (std::int64_t index = 0; index < count && !interrupted(); ++index) {
    Call call = draw_exported(contract, plain, options.seed, index);
    if (call.placement.paging) compact_pages(call, 1);
    const std::string name = fmt::format("case-{:0{}}", index + 1, digits);
    const Archive archive = exported_inputs(call, contract);
    write_case(folder / name, options.format, archive);
    cases.push_back(
        {{"name", name},
         {"values", fmt::format("{} scores, {} V", name_of(call.values.scores), name_of(call.values.v))},
         {"options", Json::parse(recording::metadata_text(archive.metadata))}});
  }
  const std::string manifest = pretty({{"format", recording::kManifestFormat},
                                       {"version", recording::kManifestVersion},
                                       {"seed", options.seed},
                                       {"generator_version", kGeneratorVersion},
                                       {"contract", Json::parse(contract_text(contract))},
                                       {"cases", cases}});
  write_new_file(folder / recording::kManifestName, manifest);
  write_new_file(folder / "README.md", instructions_for(contract));
  if (interrupted()) throw Interrupted();
  if (options.json) fmt::print("{}", manifest);
  say(options,
      fmt::format("Wrote {} of seed {} to {}, with: {}.\nAdd each one's output as {} says, then run:\n  {} "
                  "judge {}\n",
                  counted(count, "case"), options.seed, report::printable(folder.string()),
                  (contract.features - kExpectedFeatures).text(),
                  report::printable((folder / "README.md").string()), options.program, path_word(folder)));
  return 0;
}

}  // namespace attnfuzz::driver
