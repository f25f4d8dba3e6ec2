#include "problem/case_file.hpp"
#include "problem/json_writer.hpp"
#include "problem/shapes.hpp"
#include "problem/split_case_file.hpp"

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

Json compute_json(const Call& call) {
  Json json = Json::object();
  json["dtype"] = json_of(call.dtype);
  json["heads"] = {{"q", call.heads.q}, {"kv", call.heads.kv}, {"qk_size", call.heads.qk_size}};
  put(json["heads"], "v_size", call.heads.v_size, call.heads.qk_size);
  const Options& options = call.options;
  put(json, "causal", options.causal);
  put(json, "alignment", options.alignment);
  put(json, "window_left", options.window_left, -1);
  put(json, "window_right", options.window_right, -1);
  if (options.scale) json["scale"] = json_of(*options.scale);
  put(json, "softcap", options.softcap);
  put(json, "temperature_len", options.temperature_len);
  put(json, "alibi_slopes", call.slopes);
  put(json, "sinks", options.sinks);
  put(json, "broadcast_kv", call.broadcast_kv);
  if (call.mask) json["mask"] = mask_json(*call.mask);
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
  put(json, "needle", values.needle);
  put(json, "v", values.v);
  put(json, "v_gain", values.v_gain, 1);
  put(json, "probes", values.probes);
  return json;
}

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

}  // namespace

std::string case_text(const Case& c) {
  Json json{{"format", kCaseFormat}, {"version", kCaseVersion}};
  if (!c.note.empty()) json["note"] = c.note;
  put(json, "accuracy", c.accuracy);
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
