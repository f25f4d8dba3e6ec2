#include "oracle/attention/causes/misread_inputs.hpp"

#include <algorithm>

namespace attnfuzz::oracle {

MisreadInputs::MisreadInputs(const Evidence& call)
    : call_(call), others_(call.other_inputs.begin(), call.other_inputs.end()) {
  if (call.problem.requests.empty()) return;
  add_fp8(call.problem.requests.front());
  add_mla();
  if (call.has_tree) add_tree(call.problem.requests.front());
}

Evidence MisreadInputs::evidence() const {
  Evidence evidence = call_;
  evidence.other_inputs = others_;
  return evidence;
}

void MisreadInputs::add(bool applies, const char* name, const char* text,
                        const std::function<void(RequestInputs&)>& change) {
  if (!applies) return;
  auto& requests = requests_.emplace_back(call_.problem.requests.begin(), call_.problem.requests.end());
  std::for_each(requests.begin(), requests.end(), change);
  others_.push_back({name, text, requests});
}

TensorView MisreadInputs::made(Dtype dtype, std::int64_t tokens, int heads, std::int64_t columns,
                               const std::function<float(std::int64_t, int, std::int64_t)>& element) {
  std::vector<std::byte>& bytes = tensors_.emplace_back((tokens * heads * columns + 1) * bytes_of(dtype));
  for (std::int64_t n = 0; n < tokens * heads * columns; ++n)
    store(dtype, element(n / columns / heads, static_cast<int>(n / columns % heads), n % columns),
          &bytes[n * bytes_of(dtype)]);
  return {bytes.data(), dtype, heads * columns, heads > 1 ? columns : 0};
}

void MisreadInputs::add_fp8(const RequestInputs& first) {
  const bool e4m3 = first.k.dtype == Dtype::e4m3;
  add(is_fp8(first.k.dtype), "other_fp8_type",
      e4m3 ? "e4m3 bytes are read as e5m2" : "e5m2 bytes are read as e4m3", [](RequestInputs& r) {
        for (TensorView* view : {&r.q, &r.k, &r.v}) {
          if (is_fp8(view->dtype)) view->dtype = view->dtype == Dtype::e4m3 ? Dtype::e5m2 : Dtype::e4m3;
        }
      });
  const Descales& stated = first.descales;
  add(!stated.q.empty(), "no_q_descale", "Q's descale is left out",
      [](RequestInputs& r) { r.descales.q = {}; });
  add(!stated.k.empty(), "no_k_descale", "K's descale is left out",
      [](RequestInputs& r) { r.descales.k = {}; });
  add(!stated.v.empty(), "no_v_descale", "V's descale is left out",
      [](RequestInputs& r) { r.descales.v = {}; });
  add(!stated.empty(), "no_descales", "all descales are left out", [](RequestInputs& r) { r.descales = {}; });
  add(!stated.empty(), "descales_swapped", "the descales of K and V are swapped",
      [](RequestInputs& r) { std::swap(r.descales.k, r.descales.v); });
  add(!stated.empty(), "k_descale_for_v", "V uses K's descale",
      [](RequestInputs& r) { r.descales.v = r.descales.k; });
  add(std::max({stated.q.size(), stated.k.size(), stated.v.size()}) > 1, "descales_of_first_head",
      "every KV head uses the first head's descales", [](RequestInputs& r) {
        for (auto* list : {&r.descales.q, &r.descales.k, &r.descales.v})
          *list = list->first(list->empty() ? 0 : 1);
      });
  add(!stated.empty() && call_.problem.requests.size() > 1, "descales_of_first_request",
      "every request uses the first request's descales", [&](RequestInputs& r) { r.descales = stated; });
}

void MisreadInputs::add_mla() {
  const Heads& heads = call_.problem.semantics.heads;
  const bool absorbed = have_same_sizes(heads, kAbsorbedHeads);
  add(absorbed || have_same_sizes(heads, kMlaHeads), "no_rope_columns",
      "the scores leave out the last 64 columns of Q and K", [&](RequestInputs& r) {
        r.q = made(r.q.dtype, r.q_len, heads.q, heads.qk_size,
                   [&](std::int64_t row, int head, std::int64_t column) {
                     return column < heads.v_size ? r.q.at(row, head, column) : 0;
                   });
      });
  add(absorbed, "v_from_last_columns", "V is taken from the last 512 columns of K, not the first",
      [&](RequestInputs& r) {
        if (r.kv_len == 0) return;
        r.v = r.k;
        r.v.data = r.k.address(0, 0, heads.qk_size - heads.v_size);
      });
}

void MisreadInputs::add_tree(const RequestInputs& first) {
  constexpr float kHides = -std::numeric_limits<float>::infinity();
  const auto entry = [](const RequestInputs& of, std::int64_t row, std::int64_t node) {
    const std::int64_t key = of.kv_len - of.q_len + node;
    return row < of.q_len && key >= 0 && key < of.kv_len ? of.bias.at(row, 0, key) : kHides;
  };
  const auto between_nodes = [&](RequestInputs& r,
                                 const std::function<float(std::int64_t, std::int64_t)>& of_node) {
    const std::int64_t prefix = r.kv_len - r.q_len;
    r.bias = made(Dtype::bf16, r.q_len, 1, r.kv_len, [&](std::int64_t row, int, std::int64_t key) {
      return key < prefix ? 0 : of_node(row, key - prefix);
    });
  };
  add(true, "tree_transposed", "the tree is transposed: a node sees its descendants, not its ancestors",
      [&](RequestInputs& r) {
        between_nodes(r, [&](std::int64_t seeing, std::int64_t seen) { return entry(r, seen, seeing); });
      });
  add(call_.problem.requests.size() > 1, "tree_of_first_request",
      "every request uses the first request's tree", [&](RequestInputs& r) {
        between_nodes(r, [&](std::int64_t row, std::int64_t node) { return entry(first, row, node); });
      });
}

}  // namespace attnfuzz::oracle
