#include "harness/attention/stages/gather.hpp"

#include "problem/attention/option_features.hpp"
#include "problem/attention/scaled_cache.hpp"

namespace attnfuzz {
namespace {

ScaledV scaled_v_of(const Call& call, const StoredInputs& stored) {
  const ScaledRows rows = scaled_rows(call, Tensor::v);
  const std::vector<std::byte>& bytes = call.v_in_k ? stored.k : stored.v;
  std::vector<float> values(rows.columns());
  ScaledV found;
  for (std::size_t offset = 0; offset < bytes.size(); offset += rows.plain_bytes()) {
    rows.dequantise(&bytes[offset], values);
    add_to_scaled_v(rows, &bytes[offset], values, call.scaled->v_descale, found);
  }
  return found;
}

}  // namespace

Gathered gathered(const Call& call, const LogicalInputs& inputs, const KeysOfRow& keys_of) {
  Gathered all{{.dtype = call.dtype,
                .heads = call.heads,
                .options = call.options,
                .values = call.values,
                .fp8 = call.fp8,
                .v_in_k = call.v_in_k,
                .scaled = call.scaled},
               {inputs.q}};
  all.call.placement.with_lse = call.placement.with_lse;
  for (const Feature mask : {Feature::causal, Feature::top_left, Feature::window, Feature::chunk})
    turn_off(all.call.options, mask);

  std::vector<std::int64_t> tokens;
  std::int64_t first_key = 0;
  const ListBlock block = call.lists->block;
  const Call unmasked{.lists = call.lists};
  for (const Request& request : call.requests) {
    KeyList list;
    for (int row = 0; row < request.q_len; ++row) {
      if (row % block.rows == 0) list = key_list(call, request, row / block.rows);
      const std::vector<int> keys =
          keys_of ? keys_of(request, row, list) : listed_keys(call, request, row, list);
      all.do_masks_hide_keys = all.do_masks_hide_keys || (call.options != all.call.options &&
                                                          keys != listed_keys(unmasked, request, row, list));
      all.call.requests.push_back(
          {.sequence = request.sequence, .q_len = 1, .kv_len = static_cast<int>(keys.size())});
      for (const int key : keys) tokens.push_back(first_key + key);
    }
    first_key += request.kv_len;
  }
  for (const auto tensor : {&LogicalInputs::k, &LogicalInputs::v}) {
    const DenseTensor& from = inputs.*tensor;
    DenseTensor& to = all.inputs.*tensor =
                          DenseTensor(from.dtype(), std::ssize(tokens), from.heads(), from.columns());
    const std::size_t bytes = std::size_t{1} * from.heads() * from.columns() * bytes_of(from.dtype());
    for (std::int64_t n = 0; n < std::ssize(tokens); ++n)
      std::memcpy(to.row(n, 0), from.row(tokens[n], 0), bytes);
  }
  spread_descales(all.call, all.inputs);
  return all;
}

void scatter(const Call& call, std::int64_t& request, std::int64_t& row) {
  row = request;
  for (request = 0; row >= call.requests[request].q_len; ++request) row -= call.requests[request].q_len;
}

Semantics with_stages(Semantics semantics, const Call& call, const LogicalInputs& inputs) {
  if (call.scaled) semantics.scaled = scaled_v_of(call, inputs.stored);
  semantics.is_q_rotated = call.rotary && call.rotary->angles == Angles::any;
  return semantics;
}

}  // namespace attnfuzz
