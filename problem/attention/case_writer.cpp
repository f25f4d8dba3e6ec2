#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "problem/case_file.hpp"
#include "problem/file_parts.hpp"
#include "problem/merge/case_file.hpp"
#include "problem/planner/case_file.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz {
namespace {

void put_object(Json& parent, const char* key, Json object) {
  if (!object.empty()) parent[key] = std::move(object);
}

Json request_json(const Request& request, int index) {
  Json json = Json::object();
  put(json, "sequence", request.sequence, index);
  json["q_len"] = request.q_len;
  json["kv_len"] = request.kv_len;
  if (request.prefix) json["prefix"] = {{"sequence", request.prefix->sequence}, {"len", request.prefix->len}};
  put(json, "alibi_slopes", request.slopes);
  put(json, "path", request.path);
  return json;
}

Json mask_json(const Mask& mask) {
  Json json{{"type", json_of(mask.type)}, {"pattern", json_of(mask.pattern)}};
  put(json, "seed", mask.seed);
  put(json, "empty_rows", mask.empty_rows);
  put(json, "hidden", mask.hidden);
  put(json, "bias", mask.bias);
  put(json, "broadcast", mask.broadcast);
  put(json, "broadcasting", mask.broadcasting);
  return json;
}

Json tree_json(const Mask& tree) {
  Json json = Json::object();
  put(json, "seed", tree.seed);
  put(json, "parents", tree.parents);
  return json;
}

Json fp8_json(const Fp8& fp8) {
  Json json{{"dtype", json_of(fp8.dtype)}};
  put(json, "with_q", fp8.with_q);
  for (std::size_t i = 0; i < kDescales.size(); ++i) {
    const std::vector<float>& descale = fp8.*kDescales[i];
    if (!descale.empty())
      json[kDescaleNames[i]] = descale.size() == 1 ? json_of(descale[0]) : json_of(descale);
  }
  return json;
}

Json compute_json(const Call& call) {
  Json json = Json::object();
  json["dtype"] = json_of(call.dtype);
  json["heads"] = {{"q", call.heads.q}, {"kv", call.heads.kv}, {"qk_size", call.heads.qk_size}};
  put(json["heads"], "v_size", call.heads.v_size, call.heads.qk_size);
  put(json, "v_in_k", call.v_in_k);
  if (call.fp8) json["fp8"] = fp8_json(*call.fp8);
  const Options& options = call.options;
  put(json, "causal", options.causal);
  put(json, "alignment", options.alignment);
  put(json, "window_left", options.window_left, -1);
  put(json, "window_right", options.window_right, -1);
  put(json, "chunk", options.chunk);
  if (options.scale) json["scale"] = json_of(*options.scale);
  put(json, "softcap", options.softcap);
  put(json, "temperature_len", options.temperature_len);
  put(json, "alibi_slopes", call.slopes);
  put(json, "sinks", options.sinks);
  put(json, "broadcast_kv", call.broadcast_kv);
  if (call.has_tree()) json["tree"] = tree_json(*call.mask);
  if (call.mask && !call.has_tree()) json["mask"] = mask_json(*call.mask);
  put(json, "append", call.append);
  Json& requests = json["requests"] = Json::array();
  for (const Request& request : call.requests)
    requests.push_back(request_json(request, static_cast<int>(requests.size())));
  return json;
}

Json values_json(const Values& values) {
  Json json = Json::object();
  put(json, "seed", values.seed);
  put(json, "scores", values.scores);
  put(json, "score_gain", values.score_gain, 1);
  put(json, "k_gain", values.k_gain, 1);
  put(json, "needle", values.needle);
  put(json, "v", values.v);
  put(json, "v_gain", values.v_gain, 1);
  put(json, "probes", values.probes);
  return json;
}

Json paging_json(const Paging& paging, const std::vector<Request>& requests) {
  Json json{{"page_size", paging.page_size}, {"pool_pages", paging.pool_pages}};
  put(json, "spare_columns", paging.spare_columns);
  put(json, "table_pad", paging.table_pad);
  put(json, "padding", paging.padding);
  put(json, "expired", paging.expired);
  // A line of a file can stand for millions of pages in order, and spelled out they could not be read back.
  constexpr std::int64_t kMostSpelledOut = 1 << 17;
  if (pages_in_order(requests) > kMostSpelledOut) return json;
  Json& table = json["table"] = Json::array();
  for (const Request& request : requests) table.push_back(json_of(request.pages));
  return json;
}

Json placement_json(const Call& call) {
  const Placement& placement = call.placement;
  Json json = Json::object();
  put(json, "form", placement.form);
  put(json, "spare_keys", placement.spare_keys);
  if (placement.paging) json["paging"] = paging_json(*placement.paging, call.requests);
  if (placement.cache) json["cache"] = json_of(*placement.cache);
  put_object(json, "q", layout_json(placement.q));
  if (placement.fused_kv) {
    json["kv"] = layout_json(placement.k);
  } else {
    put_object(json, "k", layout_json(placement.k));
    put_object(json, "v", layout_json(placement.v));
  }
  put_object(json, "out", layout_json(placement.out));
  put_object(json, "lse", layout_json(placement.lse));
  put_object(json, "mask", layout_json(placement.mask));
  put_object(json, "k_new", layout_json(placement.k_new));
  put_object(json, "v_new", layout_json(placement.v_new));
  put(json, "with_lse", placement.with_lse);
  put(json, "unused", placement.unused);
  put(json, "guard", placement.guard);
  put(json, "splits", placement.splits);
  put(json, "launch", placement.launch);
  return json;
}

bool fits_version_1(const Call& call) {
  const auto has_path = [](const Request& request) { return !request.path.empty(); };
  return !call.fp8 && !call.v_in_k && !call.has_tree() && call.options.chunk == 0 && !call.placement.cache &&
         call.values.k_gain == 1 && std::none_of(call.requests.begin(), call.requests.end(), has_path);
}

int oldest_version(const Case& c) {
  return !c.merge && std::all_of(c.calls.begin(), c.calls.end(), fits_version_1) ? 1 : 2;
}

}  // namespace

Json layout_json(const Layout& layout) {
  Json json = Json::object();
  put(json, "order", layout.order);
  Json pad = Json::object();
  for (const Axis axis : every<Axis>())
    put(pad, names(axis).at(static_cast<std::size_t>(axis)), layout.pad[axis]);
  put_object(json, "pad", std::move(pad));
  put(json, "offset", layout.offset);
  return json;
}

std::string case_text(const Case& c) {
  Json json{{"format", kCaseFormat}, {"version", oldest_version(c)}};
  if (!c.note.empty()) json["note"] = c.note;
  put(json, "accuracy", c.accuracy);
  if (c.merge) {
    json["merge"] = merge_json(*c.merge);
    return pretty(json);
  }
  if (c.split) {
    json["split"] = split_json(*c.split);
    return pretty(json);
  }
  Json& calls = json["calls"] = Json::array();
  for (const Call& call : c.calls) {
    Json& parts = calls.emplace_back(Json::object());
    parts["compute"] = compute_json(call);
    put_object(parts, "values", values_json(call.values));
    put_object(parts, "placement", placement_json(call));
  }
  return pretty(json);
}

}  // namespace attnfuzz
