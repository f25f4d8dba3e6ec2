// The JSON form of an attention case, which docs/reference/case-format.md describes.
#include <fmt/format.h>

#include "problem/attention/case.hpp"
#include "problem/attention/shapes.hpp"
#include "problem/attention/validate.hpp"
#include "support/error.hpp"
#include "support/members.hpp"

namespace attnfuzz {

void members(Members& m, Heads& heads) {
  m.required("q", heads.q);
  if (m.source() != nullptr) heads.kv = heads.q;
  m.stated("kv", heads.kv);
  m.required("qk_size", heads.qk_size);
  m("v_size", heads.v_size, heads.qk_size);
}

void members(Members& m, Prefix& prefix) {
  m.required("sequence", prefix.sequence);
  m.required("len", prefix.len);
}

void members(Members& m, Mask& mask) {
  m.stated("type", mask.type);
  // The last pattern is a tree, which has a key of its own.
  static constexpr auto kPatterns = names(MaskPattern{});
  m.custom(
      "pattern",
      [&](const Field& field) {
        mask.pattern =
            static_cast<MaskPattern>(field.choice(std::span(kPatterns).first(kPatterns.size() - 1)));
      },
      [&] { return json_of(mask.pattern); });
  m("seed", mask.seed);
  m("empty_rows", mask.empty_rows);
  m("hidden", mask.hidden);
  m("bias", mask.bias);
  m("broadcast", mask.broadcast);
  m("broadcasting", mask.broadcasting);
}

void members(Members& m, Fp8& fp8) {
  m.required("dtype", fp8.dtype);
  m("with_q", fp8.with_q);
  m("per_request", fp8.per_request);
  for (std::size_t i = 0; i < kDescales.size(); ++i) {
    std::vector<float>& descales = fp8.*kDescales[i];
    m.custom(
        kDescaleNames[i],
        [&](const Field& field) {
          descales = field.is_array() ? field.as<std::vector<float>>() : std::vector{field.as<float>()};
        },
        [&] {
          return descales.empty() ? Json() : descales.size() == 1 ? json_of(descales[0]) : json_of(descales);
        });
  }
}

void members(Members& m, Scaled& scaled) {
  format_member(m, "format", scaled.format);
  m("k_descale", scaled.k_descale, 1);
  m("v_descale", scaled.v_descale, 1);
}

void members(Members& m, Values& values) {
  m("seed", values.seed);
  m("scores", values.scores);
  m("score_gain", values.score_gain, 1);
  m("k_gain", values.k_gain, 1);
  m("needle", values.needle);
  m("v", values.v);
  m("v_gain", values.v_gain, 1);
  m("probes", values.probes);
}

namespace {

Members::List request_members(Request& request, std::size_t index) {
  return [&request, index](Members& m) {
    m("sequence", request.sequence, static_cast<int>(index));
    m.required("q_len", request.q_len);
    m.required("kv_len", request.kv_len);
    m("prefix", request.prefix);
    m("alibi_slopes", request.slopes);
    m("path", request.path);
  };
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

void requests_member(Members& m, std::vector<Request>& requests) {
  m.custom(
      "requests", [](const Field&) {},
      [&] {
        Json list = Json::array();
        for (Request& request : requests)
          list.push_back(Members::write(request_members(request, list.size())));
        return list;
      });
  for (const char* key : {"cu_seqlens_q", "cu_seqlens_k"}) m.custom(key, [](const Field&) {});
  if (m.source() == nullptr) return;

  const Field& compute = *m.source();
  if (!compute.find("cu_seqlens_q") && !compute.find("cu_seqlens_k")) {
    const Field list = compute.at("requests");
    for (std::size_t i = 0; i < list.size(); ++i)
      Members::read(list.at(i), request_members(requests.emplace_back(), i));
    return;
  }
  if (compute.find("requests"))
    compute.refuse("give either requests, or cu_seqlens_q and cu_seqlens_k, not both");
  const std::vector<int> q_lens = read_running_sums(compute.at("cu_seqlens_q"));
  const std::vector<int> kv_lens = read_running_sums(compute.at("cu_seqlens_k"));
  if (q_lens.size() != kv_lens.size()) compute.at("cu_seqlens_k").refuse("must be as long as cu_seqlens_q");
  for (std::size_t i = 0; i < q_lens.size(); ++i)
    requests.push_back({.sequence = static_cast<int>(i), .q_len = q_lens[i], .kv_len = kv_lens[i]});
}

void compute_members(Members& m, Call& call) {
  m.required("dtype", call.dtype);
  m.required("heads", call.heads);
  m("v_in_k", call.v_in_k);
  m("fp8", call.fp8);
  for_each_option([&](const auto& option) { m(option.name, call.options.*option.member, option.off()); });
  m("alibi_slopes", call.slopes);
  m("broadcast_kv", call.broadcast_kv);
  m.stated("mask", call.mask, !call.has_tree());
  const auto tree_members = [&](Members& tree) {
    tree("seed", call.mask->seed);
    tree("parents", call.mask->parents);
  };
  m.custom(
      "tree",
      [&](const Field& field) {
        if (call.mask) field.refuse("a call has either a mask or a tree, not both");
        call.mask = tree_mask(0);
        Members::read(field, tree_members);
      },
      [&] { return call.has_tree() ? Members::write(tree_members) : Json(); });
  m("append", call.append);
  m("scaled", call.scaled);
  m("rotary", call.rotary);
  m("lists", call.lists);
  requests_member(m, call.requests);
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

Json table_json(const std::vector<Request>& requests) {
  // One line of a file can stand for millions of pages in order. Listed one by one, they would make a file
  // too large to read back.
  constexpr std::int64_t kMostListed = 1 << 17;
  if (pages_in_order(requests) > kMostListed) return {};
  Json table = Json::array();
  for (const Request& request : requests) table.push_back(json_of(request.pages));
  return table;
}

void paging_members(Members& m, Call& call) {
  Paging& paging = *call.placement.paging;
  m.required("page_size", paging.page_size);
  m.stated("pool_pages", paging.pool_pages);
  m("spare_columns", paging.spare_columns);
  m("table_pad", paging.table_pad);
  m("padding", paging.padding);
  m("expired", paging.expired);
  m.custom(
      "table", [&](const Field& table) { read_table(table, call); },
      [&] { return table_json(call.requests); });
  const Field* field = m.source();
  if (field == nullptr) return;
  if (!field->find("table")) {
    attention::validate_sizes(call, field->path().substr(0, field->path().find('.')));
    assign_pages_in_order(call);
  }
  field->read("pool_pages", paging.pool_pages);  // A stated size overrides the one that the table implies.
}

void placement_members(Members& m, Call& call) {
  Placement& placement = call.placement;
  m("form", placement.form);
  m("spare_keys", placement.spare_keys);
  m("spare_tokens", placement.spare_tokens);
  m("unused_rows", placement.unused_rows);
  const auto paging = [&](Members& inner) { paging_members(inner, call); };
  m.custom(
      "paging",
      [&](const Field& field) {
        placement.paging.emplace();
        Members::read(field, paging);
      },
      [&] { return placement.paging ? Members::write(paging) : Json(); });
  m("cache", placement.cache);
  for (const Tensor tensor : every<Tensor>()) {
    Layout& layout = layout_of(placement, tensor);
    m.stated(name_of(tensor), layout, layout != Layout{} && !(is_cache(tensor) && placement.fused_kv));
  }
  m.stated("kv", placement.k, placement.fused_kv);
  if (const Field* field = m.source(); field != nullptr && field->find("kv")) {
    if (field->find("k") || field->find("v"))
      field->at("kv").refuse("lays out K and V together, so k and v must be left out");
    placement.fused_kv = true;
  }
  m("spare_requests", placement.spare_requests);
  m("left_pad", placement.left_pad);
  m("with_lse", placement.with_lse);
  m("with_max_logits", placement.with_max_logits);
  m("unused", placement.unused);
  m("guard", placement.guard);
  m("splits", placement.splits);
  m("launch", placement.launch);
}

void read_calls(const Field& list, std::vector<Call>& calls) {
  check_count(list.path(), list.size(), limits::kCalls, "calls");
  std::int64_t table_entries = 0;
  for (std::size_t i = 0; i < list.size(); ++i) {
    Members::read_value(list.at(i), calls.emplace_back());
    // Without a table, a few bytes of JSON can imply millions of entries, so the total is limited too.
    for (const Request& request : calls.back().requests) table_entries += std::ssize(request.pages);
    if (table_entries > limits::kTableEntries)
      list.refuse(
          fmt::format("the page tables together are past the limit of {} entries", limits::kTableEntries));
  }
}

}  // namespace

void members(Members& m, Call& call) {
  m.nested("compute", [&](Members& inner) { compute_members(inner, call); }, /*is_required=*/true);
  m("values", call.values);
  m.nested("placement", [&](Members& inner) { placement_members(inner, call); });
}

void attention::members(Members& m, Case& c) {
  m("accuracy", c.accuracy);
  m.custom(
      "calls", [&](const Field& list) { read_calls(list, c.calls); },
      [&] { return Members::json_value(c.calls); });
}

}  // namespace attnfuzz
