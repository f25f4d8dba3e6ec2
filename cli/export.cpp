#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/session.hpp"
#include "harness/interrupt.hpp"
#include "harness/logical.hpp"
#include "problem/describe.hpp"
#include "problem/json_writer.hpp"
#include "problem/shapes.hpp"
#include "problem/text_file.hpp"
#include "properties/case_gen.hpp"
#include "properties/directed.hpp"
#include "properties/edits.hpp"
#include "properties/property.hpp"
#include "recording/files.hpp"
#include "recording/formats.hpp"
#include "recording/metadata.hpp"
#include "report/text.hpp"

namespace attnfuzz::cli {
namespace {

namespace fs = std::filesystem;
using recording::Archive;
using recording::Shape;
using recording::Storage;

constexpr std::int64_t kMostFiles = 100'000;
constexpr std::int64_t kMostPoolElements = std::int64_t{1} << 27;

/// What nearly every kernel takes.
constexpr const char* kUsualContract = R"({"dtypes": ["bf16"], "head_dims": [64, 128],
  "features": ["causal", "window", "scale", "gqa", "packed"],
  "without": ["empty_requests", "empty_batch", "rows_without_keys"]})";

/// A file holds values, not where they lie or how the kernel is called.
constexpr Features kOfMemory{Feature::strides,     Feature::fused_kv,   Feature::broadcast_kv,
                             Feature::far_offsets, Feature::stream,     Feature::graph,
                             Feature::splits,      Feature::empty_batch};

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

The options are strings, in each case and in `attnfuzz-export.json`. They mean what they do in FlashAttention:
`causal`, `softmax_scale` (1 / sqrt(head size) if absent), `window_size_left`, `window_size_right` and `softcap`. Row i
of a request stands at key `kv_len - q_len + i`, unless `alignment` is `top_left`. The output must have the type of `q`,
but may be saved widened to fp32. NumPy has no bf16: `.view(ml_dtypes.bfloat16)` restores it.
)";

Contract contract_for(const Options& options) {
  const Contract usual = parse_contract(kUsualContract);
  Contract contract = usual;
  try {
    if (!options.contract_file.empty()) contract = parse_contract(read_file(options.contract_file));
    if (contract.has(Feature::planner))
      throw Error("is a planner's, and only attention calls can be exported");
  } catch (const Error& error) {
    throw Error(options.contract_file + ": " + error.what());
  }
  // There is no kernel to probe for what the contract leaves out.
  if (contract.unstated.has(Probed::dtypes)) contract.dtypes = usual.dtypes;
  if (contract.unstated.has(Probed::head_dims)) contract.head_dims = usual.head_dims;
  if (contract.unstated.has(Probed::page_sizes)) contract.page_sizes.listed = {16};
  if (contract.unstated.has(Probed::features))
    contract.features =
        ((usual.features - contract.not_probed) - (kExpectedFeatures - contract.features)) | contract.always;
  contract.unstated = {};
  contract.features = consistent(contract.features - kOfMemory);
  return contract;
}

/// Every second case has probes. The others are first a plain case for each option, then any.
Call draw_exported(const Contract& contract, std::uint64_t seed, std::int64_t index) {
  const std::vector<Feature> directed = (contract.features & kMathFeatures).members();
  const bool probes = index % 2 == 0;
  if (!probes && index / 2 < std::ssize(directed))
    return directed_case(contract, directed[index / 2]).calls.front();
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

class Writer {
 public:
  Writer(const Call& call, const Contract& contract) : call_(call), extents_(extents_of(call)) {
    archive_.metadata =
        recording::metadata_of({call.heads, call.options, contract.conventions, contract.arithmetic});
    archive_.metadata.push_back({"dtype", std::string(name_of(call.dtype))});
    archive_.metadata.push_back({"layout", "thd"});
    archive_.metadata.push_back({"kv_layout", call.placement.paging ? "pshd" : "thd"});
  }

  Archive archive() && {
    const LogicalInputs inputs = make_inputs(call_);
    const Heads& heads = call_.heads;
    add("q", Storage::of(call_.dtype), {extents_.q_rows, heads.q, heads.qk_size}, inputs.q.bytes());
    add_offsets("cu_seqlens_q", &Request::q_len);
    if (call_.placement.paging) {
      add_cache("k", inputs.k);
      add_cache("v", inputs.v);
      add_table();
    } else {
      add("k", Storage::of(call_.dtype), {extents_.kv_rows, heads.kv, heads.qk_size}, inputs.k.bytes());
      add("v", Storage::of(call_.dtype), {extents_.kv_rows, heads.kv, heads.v_size}, inputs.v.bytes());
      add_offsets("cu_seqlens_k", &Request::kv_len);
    }
    std::vector<float> slopes = call_.slopes;
    for (const Request& request : call_.requests)
      slopes.insert(slopes.end(), request.slopes.begin(), request.slopes.end());
    add_floats("alibi_slopes", call_.has_request_slopes() ? Shape{extents_.batch, heads.q} : Shape{heads.q},
               slopes);
    add_floats("sinks", {heads.q}, call_.options.sinks);
    return std::move(archive_);
  }

 private:
  void add(const char* name, Storage storage, Shape shape, std::span<const std::byte> bytes) {
    archive_.arrays.emplace_back(
        name, storage, std::move(shape),
        recording::copy_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  }
  void add_ints(const char* name, Shape shape, std::span<const std::int32_t> values) {
    add(name, {Storage::Kind::signed_integer, 4}, std::move(shape), std::as_bytes(values));
  }
  void add_floats(const char* name, Shape shape, std::span<const float> values) {
    if (!values.empty()) add(name, Storage::of(Dtype::fp32), std::move(shape), std::as_bytes(values));
  }

  void add_offsets(const char* name, int Request::* length) {
    std::vector<std::int32_t> offsets{0};
    for (const Request& request : call_.requests) offsets.push_back(offsets.back() + request.*length);
    add_ints(name, {std::ssize(offsets)}, offsets);
  }

  void add_cache(const char* name, const DenseTensor& keys) {
    const Paging& paging = *call_.placement.paging;
    const std::int64_t width = bytes_of(call_.dtype);
    const std::int64_t slot_bytes = width * call_.heads.kv * keys.columns();
    std::vector<std::byte> pool(slot_bytes * paging.page_size * paging.pool_pages);
    const float unused = call_.placement.unused == Filler::loud ? 1000 : NAN;
    for (std::int64_t at = 0; at < std::ssize(pool); at += width) store(call_.dtype, unused, &pool[at]);
    std::int64_t token = 0;
    for (const Request& request : call_.requests) {
      for (int key = 0; key < request.kv_len; ++key, ++token) {
        const std::int64_t slot =
            std::int64_t{request.pages[key / paging.page_size]} * paging.page_size + key % paging.page_size;
        std::copy_n(keys.row(token, 0), slot_bytes, &pool[slot * slot_bytes]);
      }
    }
    add(name, Storage::of(call_.dtype), {paging.pool_pages, paging.page_size, call_.heads.kv, keys.columns()},
        pool);
  }

  /// Page 0 is spare.
  void add_table() {
    const std::int32_t padding = call_.placement.paging->padding == TablePadding::spare_page ? 0 : -1;
    std::vector<std::int32_t> table;
    std::vector<std::int32_t> lengths;
    for (const Request& request : call_.requests) {
      table.insert(table.end(), request.pages.begin(), request.pages.end());
      lengths.push_back(request.kv_len);
      table.resize(lengths.size() * extents_.table_width, padding);
    }
    add_ints("block_table", {extents_.batch, extents_.table_width}, table);
    add_ints("seqused_k", {extents_.batch}, lengths);
  }

  const Call& call_;
  Extents extents_;
  Archive archive_;
};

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

  Json cases = Json::array();
  const std::size_t digits = std::max<std::size_t>(std::to_string(count).size(), 3);
  for (std::int64_t index = 0; index < count && !interrupted(); ++index) {
    Call call = draw_exported(contract, options.seed, index);
    if (call.placement.paging) compact_pages(call, 1);
    const std::string name = fmt::format("case-{:0{}}", index + 1, digits);
    const Archive archive = Writer(call, contract).archive();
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
  write_new_file(folder / "README.md", kInstructions);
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

}  // namespace attnfuzz::cli
