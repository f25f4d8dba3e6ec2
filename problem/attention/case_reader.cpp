#include <fmt/core.h>

#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "problem/attention/validate.hpp"
#include "problem/case_file.hpp"
#include "problem/file_parts.hpp"
#include "problem/merge/case_file.hpp"
#include "problem/planner/case_file.hpp"
#include "support/error.hpp"
#include "support/field.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

Heads read_heads(const Field& field) {
  field.expect_keys({"q", "kv", "qk_size", "v_size"});
  Heads heads;
  field.at("q").read(heads.q);
  field.at("qk_size").read(heads.qk_size);
  heads.kv = heads.q;
  heads.v_size = heads.qk_size;
  field.read("kv", heads.kv);
  field.read("v_size", heads.v_size);
  return heads;
}

Request read_request(const Field& field, int index) {
  field.expect_keys({"sequence", "q_len", "kv_len", "prefix", "alibi_slopes", "path"});
  Request request{.sequence = index};
  field.read("sequence", request.sequence);
  field.at("q_len").read(request.q_len);
  field.at("kv_len").read(request.kv_len);
  field.read("alibi_slopes", request.slopes);
  field.read("path", request.path);
  if (const auto prefix = field.find("prefix")) {
    prefix->expect_keys({"sequence", "len"});
    request.prefix = Prefix{prefix->at("sequence").as<int>(), prefix->at("len").as<int>()};
  }
  return request;
}

std::vector<int> read_running_sums(const Field& field) {
  const auto sums = field.as<std::vector<int>>();
  if (sums.empty() || sums.front() != 0) field.refuse("must start with 0");
  std::vector<int> lengths;
  for (std::size_t i = 1; i < sums.size(); ++i) {
    if (sums[i] < sums[i - 1]) field.at(i).refuse(fmt::format("falls from {} to {}", sums[i - 1], sums[i]));
    lengths.push_back(sums[i] - sums[i - 1]);
  }
  return lengths;
}

std::vector<Request> read_requests(const Field& compute) {
  std::vector<Request> requests;
  if (!compute.find("cu_seqlens_q") && !compute.find("cu_seqlens_k")) {
    const Field list = compute.at("requests");
    for (std::size_t i = 0; i < list.size(); ++i)
      requests.push_back(read_request(list.at(i), static_cast<int>(i)));
    return requests;
  }
  if (compute.find("requests"))
    compute.refuse("give either requests, or cu_seqlens_q and cu_seqlens_k, not both");
  const std::vector<int> q_lens = read_running_sums(compute.at("cu_seqlens_q"));
  const std::vector<int> kv_lens = read_running_sums(compute.at("cu_seqlens_k"));
  if (q_lens.size() != kv_lens.size()) compute.at("cu_seqlens_k").refuse("must be as long as cu_seqlens_q");
  for (std::size_t i = 0; i < q_lens.size(); ++i) {
    requests.push_back({.sequence = static_cast<int>(i), .q_len = q_lens[i], .kv_len = kv_lens[i]});
  }
  return requests;
}

Mask read_mask(const Field& field) {
  field.expect_keys({"type", "pattern", "seed", "empty_rows", "hidden", "bias", "broadcast", "broadcasting"});
  Mask mask;
  field.read("type", mask.type);
  // The last pattern, a tree, has a key of its own.
  constexpr auto kPatterns = names(MaskPattern{});
  if (const auto pattern = field.find("pattern"))
    mask.pattern =
        static_cast<MaskPattern>(pattern->choice(std::span(kPatterns).first(kPatterns.size() - 1)));
  field.read("seed", mask.seed);
  field.read("empty_rows", mask.empty_rows);
  field.read("hidden", mask.hidden);
  field.read("bias", mask.bias);
  field.read("broadcast", mask.broadcast);
  field.read("broadcasting", mask.broadcasting);
  return mask;
}

Mask read_tree(const Field& field) {
  field.expect_keys({"seed", "parents"});
  Mask tree = tree_mask(0);
  field.read("seed", tree.seed);
  field.read("parents", tree.parents);
  return tree;
}

Fp8 read_fp8(const Field& field) {
  field.expect_keys({"dtype", "with_q", "q_descale", "k_descale", "v_descale"});
  Fp8 fp8;
  fp8.dtype = field.at("dtype").choice(std::array{"e4m3", "e5m2"}) == 0 ? Dtype::e4m3 : Dtype::e5m2;
  field.read("with_q", fp8.with_q);
  for (std::size_t i = 0; i < kDescales.size(); ++i) {
    if (const auto descale = field.find(kDescaleNames[i]))
      fp8.*kDescales[i] =
          descale->is_array() ? descale->as<std::vector<float>>() : std::vector{descale->as<float>()};
  }
  return fp8;
}

void read_compute(const Field& field, Call& call) {
  field.expect_keys({"dtype",   "heads",           "requests",     "cu_seqlens_q", "cu_seqlens_k",
                     "causal",  "alignment",       "window_left",  "window_right", "scale",
                     "softcap", "temperature_len", "alibi_slopes", "sinks",        "broadcast_kv",
                     "mask",    "append",          "chunk",        "tree",         "fp8",
                     "v_in_k"});
  field.at("dtype").read(call.dtype);
  call.heads = read_heads(field.at("heads"));
  call.requests = read_requests(field);
  field.read("causal", call.options.causal);
  field.read("alignment", call.options.alignment);
  field.read("window_left", call.options.window_left);
  field.read("window_right", call.options.window_right);
  field.read("scale", call.options.scale);
  field.read("softcap", call.options.softcap);
  field.read("temperature_len", call.options.temperature_len);
  field.read("sinks", call.options.sinks);
  field.read("alibi_slopes", call.slopes);
  field.read("broadcast_kv", call.broadcast_kv);
  field.read("append", call.append);
  if (const auto mask = field.find("mask")) call.mask = read_mask(*mask);
  field.read("chunk", call.options.chunk);
  field.read("v_in_k", call.v_in_k);
  if (const auto fp8 = field.find("fp8")) call.fp8 = read_fp8(*fp8);
  if (const auto tree = field.find("tree")) {
    if (call.mask) tree->refuse("a call has either a mask or a tree, not both");
    call.mask = read_tree(*tree);
  }
}

void read_values(const Field& field, Values& values) {
  field.expect_keys({"seed", "scores", "score_gain", "needle", "v", "v_gain", "probes", "k_gain"});
  field.read("k_gain", values.k_gain);
  field.read("seed", values.seed);
  field.read("scores", values.scores);
  field.read("score_gain", values.score_gain);
  field.read("needle", values.needle);
  field.read("v", values.v);
  field.read("v_gain", values.v_gain);
  field.read("probes", values.probes);
}

void read_table(const Field& table, Call& call) {
  if (table.size() != call.requests.size()) {
    table.refuse(fmt::format("has {} rows, but there are {} requests", table.size(), call.requests.size()));
  }
  std::int64_t highest = -1;
  for (std::size_t i = 0; i < table.size(); ++i) {
    table.at(i).read(call.requests[i].pages);
    for (const std::int32_t page : call.requests[i].pages) highest = std::max<std::int64_t>(highest, page);
  }
  call.placement.paging->pool_pages = static_cast<int>(std::min<std::int64_t>(highest + 2, INT_MAX));
}

void read_paging(const Field& field, Call& call, const std::string& call_path) {
  field.expect_keys({"page_size", "pool_pages", "table", "spare_columns", "table_pad", "padding", "expired"});
  Paging& paging = call.placement.paging.emplace();
  field.at("page_size").read(paging.page_size);
  field.read("spare_columns", paging.spare_columns);
  field.read("table_pad", paging.table_pad);
  field.read("padding", paging.padding);
  field.read("expired", paging.expired);
  if (const auto table = field.find("table")) {
    read_table(*table, call);
  } else {
    validate_sizes(call, call_path);
    assign_pages_in_order(call);
  }
  field.read("pool_pages", paging.pool_pages);
}

void read_placement(const Field& field, Call& call, const std::string& call_path) {
  field.expect_keys({"paging", "q", "k", "v", "kv", "out", "lse", "mask", "k_new", "v_new", "form",
                     "spare_keys", "unused", "guard", "with_lse", "splits", "launch", "cache"});
  Placement& placement = call.placement;
  for (const Tensor tensor : every<Tensor>()) {
    if (const auto layout = field.find(name_of(tensor))) layout_of(placement, tensor) = read_layout(*layout);
  }
  if (const auto fused = field.find("kv")) {
    if (field.find("k") || field.find("v"))
      fused->refuse("lays out K and V together, so k and v must be left out");
    placement.fused_kv = true;
    placement.k = read_layout(*fused);
  }
  field.read("cache", placement.cache);
  field.read("form", placement.form);
  field.read("spare_keys", placement.spare_keys);
  field.read("unused", placement.unused);
  field.read("guard", placement.guard);
  field.read("with_lse", placement.with_lse);
  field.read("splits", placement.splits);
  field.read("launch", placement.launch);
  if (const auto paging = field.find("paging")) read_paging(*paging, call, call_path);
}

Call read_call(const Field& field) {
  field.expect_keys({"compute", "values", "placement"});
  Call call;
  read_compute(field.at("compute"), call);
  if (const auto values = field.find("values")) read_values(*values, call.values);
  if (const auto placement = field.find("placement")) read_placement(*placement, call, field.path());
  return call;
}

void check_header(const Field& root) {
  const auto format = root.is_object() ? root.find("format") : std::nullopt;
  if (!format || format->as<std::string>() != kCaseFormat) {
    root.refuse(fmt::format(R"(is not a case: it must be an object with "format": "{}")", kCaseFormat));
  }
  const Field version = root.at("version");
  if (version.integer(1, INT_MAX) > kCaseVersion) {
    version.refuse(fmt::format("is {}, but this release reads up to {}; upgrade attnfuzz", version.as<int>(),
                               kCaseVersion));
  }
}

}  // namespace

Layout read_layout(const Field& field) {
  field.expect_keys({"order", "pad", "offset"});
  Layout layout;
  field.read("order", layout.order);
  field.read("offset", layout.offset);
  if (const auto pad = field.find("pad")) {
    pad->expect_keys({"kv", "batch", "page", "token", "head", "column"});
    for (const Axis axis : every<Axis>()) pad->read(name_of(axis), layout.pad[axis]);
  }
  return layout;
}

Case parse_case(std::string_view bytes) {
  const auto document = parse_json(bytes);
  const Field root(*document, "");
  check_header(root);
  root.expect_keys({"format", "version", "note", "calls", "split", "accuracy", "merge"});
  Case c;
  root.read("note", c.note);
  root.read("accuracy", c.accuracy);
  if (const auto merge = root.find("merge")) {
    if (root.find("calls") || root.find("split"))
      merge->refuse("a case with a merge has neither calls nor a split");
    c.merge = read_merge(*merge);
    validate(c);
    return c;
  }
  if (const auto split = root.find("split")) {
    if (root.find("calls")) split->refuse("a case has either calls or a split, not both");
    c.split = read_split(*split);
    validate(c);
    return c;
  }
  const Field calls = root.at("calls");
  if (calls.size() > limits::kCalls)
    calls.refuse(fmt::format("has more than the limit of {} calls", limits::kCalls));
  std::int64_t table_entries = 0;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    c.calls.push_back(read_call(calls.at(i)));
    // A short file can ask for a long table in each of its calls.
    for (const Request& request : c.calls.back().requests) table_entries += std::ssize(request.pages);
    if (table_entries > limits::kTableEntries) {
      calls.refuse(
          fmt::format("the page tables together are past the limit of {} entries", limits::kTableEntries));
    }
  }
  validate(c);
  return c;
}

Case load_case(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  try {
    return parse_case(bytes);
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace attnfuzz
