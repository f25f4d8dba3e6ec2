#include "harness/attention/stages/stored_values.hpp"

#include "oracle/attention/cpu/key_cache.hpp"
#include "problem/attention/patterns.hpp"

#include <cmath>

namespace attnfuzz {

std::vector<float> row_values(const DenseTensor& tensor, std::int64_t token, int head) {
  std::vector<float> values(tensor.columns());
  oracle::read_vector(tensor.from(0), token, head, values);
  return values;
}

void quantise_cache(const Call& call, std::span<const RowId> keys, LogicalInputs& inputs) {
  for (const Tensor tensor : {Tensor::k, Tensor::v}) {
    const bool is_k = tensor == Tensor::k;
    if (!is_k && call.v_in_k) break;
    const DenseTensor& wanted = is_k ? inputs.k : inputs.v;
    const ScaledRows rows = scaled_rows(call, tensor);
    const float descale = is_k ? call.scaled->k_descale : call.scaled->v_descale;
    // No writer could store a value beyond the largest scale. Other types of scale reach past every input.
    const float reach =
        rows.format().scale == ScaleType::e4m3 ? largest_code(rows.format().code) * 256 * descale : INFINITY;
    std::vector<std::byte>& stored = is_k ? inputs.stored.k : inputs.stored.v;
    stored.resize(keys.size() * call.heads.kv * rows.plain_bytes());
    DenseTensor& unquantised = is_k ? inputs.stored.k_new : inputs.stored.v_new;
    if (call.append) unquantised = DenseTensor(call.dtype, std::ssize(keys), call.heads.kv, rows.columns());
    std::byte* plain = stored.data();
    for (std::int64_t token = 0; token < std::ssize(keys); ++token) {
      for (RowId id = keys[token]; id.head < call.heads.kv; ++id.head, plain += rows.plain_bytes()) {
        std::vector<float> values = row_values(wanted, token, id.head);
        for (float& value : values) value = std::clamp(value, -reach, reach);
        if (call.append) store_saturating(call.dtype, values, unquantised.row(token, id.head));
        for (float& value : values) value /= descale;
        const patterns::RowBits bits(call.values.seed, is_k ? patterns::Stream::k : patterns::Stream::v, id);
        rows.quantise(values, bits.at(values.size()), plain);
      }
    }
  }
  dequantise_cache(call, inputs);
}

void dequantise_cache(const Call& call, LogicalInputs& inputs) {
  for (const Tensor tensor : {Tensor::k, Tensor::v}) {
    const ScaledRows rows = scaled_rows(call, tensor);
    const std::vector<std::byte>& stored =
        tensor == Tensor::k || call.v_in_k ? inputs.stored.k : inputs.stored.v;
    DenseTensor& logical = tensor == Tensor::k ? inputs.k : inputs.v;
    std::vector<float> values(rows.columns());
    for (std::int64_t n = 0; n * rows.plain_bytes() < std::ssize(stored); ++n) {
      rows.dequantise(&stored[n * rows.plain_bytes()], values);
      std::memcpy(logical.row(n / call.heads.kv, static_cast<int>(n % call.heads.kv)), values.data(),
                  logical.columns() * sizeof(float));
    }
  }
}

void rotate_new_rows(const Call& call, Tensor tensor, const PositionOf& position_of, int direction,
                     const DenseTensor& from, DenseTensor& to) {
  std::int64_t end = 0;
  for (std::int64_t r = 0; r < std::ssize(call.requests); ++r) {
    const Request& request = call.requests[r];
    end += tensor == Tensor::q ? request.q_len : request.kv_len;
    for (std::int64_t row = 0, token = end - request.q_len; token < end; ++row, ++token) {
      for (int head = 0; head < from.heads(); ++head) {
        std::vector<float> values = row_values(from, token, head);
        rotate_row(*call.rotary, call.dtype, position_of(r, row), direction, values);
        store_saturating(call.dtype, values, to.row(token, head));
      }
    }
  }
}

void turn_back_inputs(const Call& call, LogicalInputs& inputs) {
  for (const Tensor tensor : {Tensor::q, Tensor::k}) {
    DenseTensor& logical = tensor == Tensor::q ? inputs.q : inputs.k;
    DenseTensor& stored = (tensor == Tensor::q ? inputs.stored.q : inputs.stored.k_new) = logical;
    const auto position_of = [&](std::int64_t request, std::int64_t row) {
      return rotary_position(call, request, row, tensor == Tensor::q);
    };
    rotate_new_rows(call, tensor, position_of, -1, logical, stored);
    rotate_new_rows(call, tensor, position_of, 1, stored, logical);
  }
}

}  // namespace attnfuzz
