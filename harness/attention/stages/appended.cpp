#include "harness/attention/stages/appended.hpp"

#include <fmt/format.h>

#include <cmath>

#include "harness/attention/stages/stage_buffers.hpp"
#include "harness/attention/stages/stored_values.hpp"
#include "oracle/attention/written_rows.hpp"

namespace attnfuzz::attention {
namespace {

/// Copies out what the subject wrote, and restores the old bytes. Returns whether they had changed.
bool take_bytes(const Buffer& buffer, std::int64_t offset, int bytes, std::byte* target) {
  std::memcpy(target, buffer.after() + offset, bytes);
  std::memcpy(buffer.after() + offset, buffer.before() + offset, bytes);
  return std::memcmp(target, buffer.before() + offset, bytes) != 0;
}

[[noreturn]] void throw_wrong_row(Tensor tensor, const Row& row, const std::string& what) {
  throw SubjectFault{Fault::wrong_cache,
                     fmt::format("{} of request {}, position {}, head {}, {}", name_of(tensor), row.request,
                                 row.index, row.head, what)};
}

/// The rotated key, and how far each of its columns may be off.
struct WantedRow {
  std::vector<float> values;
  std::vector<double> bounds;

  std::optional<int> first_wrong(std::span<const float> got) const {
    for (int c = 0; c < std::ssize(got); ++c) {
      if (got[c] != values[c] && !(std::abs(double{got[c]} - values[c]) <= bounds[c])) return c;
    }
    return std::nullopt;
  }
};

WantedRow rotated_row(const Rotary& rotary, Dtype dtype, std::int64_t position, std::vector<float> values) {
  rotate_row(rotary, dtype, position, 1, values);
  WantedRow wanted{std::move(values)};
  wanted.bounds.resize(wanted.values.size());
  for (int pair = 0; rotary.angles == Angles::any && pair < rotary.size / 2; ++pair) {
    const auto [first, second] = rotary.columns_of(pair);
    wanted.bounds[first] = oracle::rotation_bound(dtype, wanted.values[first], wanted.values[second]);
    wanted.bounds[second] = oracle::rotation_bound(dtype, wanted.values[second], wanted.values[first]);
  }
  return wanted;
}

/// Says which mistake would give this key, or returns an empty text.
std::string rotary_mistake(const Call& call, const Row& row, std::int64_t position,
                           const std::vector<float>& given, const std::vector<float>& got) {
  if (got == given) return "; the key is stored without its rotation";
  const auto fits = [&](const Rotary& rotary, std::int64_t at) {
    return !rotated_row(rotary, call.dtype, at, given).first_wrong(got);
  };
  Rotary other = *call.rotary;
  other.interleaved = !other.interleaved;
  if (fits(other, position)) return "; the key is rotated with the other pairing of columns";
  const Request& request = call.requests[row.request];
  const std::int64_t first = rotary_position(call, row.request, 0, false);
  for (const std::int64_t at :
       {row.index, first, position - first, position - 1, position + 1, position + request.q_len}) {
    if (fits(*call.rotary, at))
      return fmt::format("; the key is rotated for position {} instead of {}", at, position);
  }
  const auto size = call.rotary->size;
  if (!std::equal(got.begin() + size, got.end(), given.begin() + size))
    return fmt::format("; columns past the rotary size of {} are changed", size);
  return "";
}

void take_plain_rows(const Call& call, Tensor tensor, const PlacedTensor& cache, LogicalInputs& inputs) {
  DenseTensor& logical = tensor == Tensor::k ? inputs.k : inputs.v;
  const bool is_rotated = tensor == Tensor::k && call.rotary;
  const int element = bytes_of(logical.dtype());
  DenseTensor written(logical.dtype(), 1, 1, logical.columns());
  std::vector<bool> is_changed(logical.columns());
  for_each_row(call, tensor, cache.geometry, [&](const Row& row) {
    if (row.role != RowRole::to_append) return;
    for (std::int64_t c = 0; c < logical.columns(); ++c) {
      is_changed[c] = take_bytes(*cache.buffer, (row.offset + cache.geometry.column_offset(c)) * element,
                                 element, written.row(0, 0) + c * element);
    }
    const std::vector<float> got = row_values(written, 0, 0);
    const std::vector<float> given =
        row_values(is_rotated ? inputs.stored.k_new : logical, row.token, row.head);
    const std::int64_t position = left_pad_of(call.placement, row.request) + row.index;
    const WantedRow wanted = rotated_row(is_rotated ? *call.rotary : Rotary{}, call.dtype, position, given);
    if (const std::optional<int> c = wanted.first_wrong(got)) {
      throw_wrong_row(
          tensor, row,
          fmt::format("column {}: {}, and the new value is {}{}", *c,
                      is_changed[*c] ? fmt::format("got {}", got[*c]) : "never written", wanted.values[*c],
                      is_rotated ? rotary_mistake(call, row, position, given, got) : ""));
    }
    if (is_rotated) std::ranges::copy(written.bytes(), logical.row(row.token, row.head));
  });
}

void take_scaled_rows(const Call& call, const Extents& extents, Tensor tensor, const GuardedTensors& tensors,
                      StoredInputs& stored) {
  const bool is_k = tensor == Tensor::k;
  const ScaledCache cache(call, extents, tensor);
  for_each_row(call, tensor, tensors[name_of(tensor)].geometry, [&](const Row& row) {
    if (row.role != RowRole::to_append) return;
    std::byte* plain =
        &(is_k ? stored.k : stored.v)[(row.token * call.heads.kv + row.head) * cache.rows().plain_bytes()];
    bool is_changed = false;
    cache.for_each_run(row, [&](const ScaledCache::Run& run) {
      is_changed |= take_bytes(buffer_of(tensors, tensor, run), run.offset, run.bytes, plain + run.plain);
    });
    const std::string wrong = oracle::judge_quantised_row(
        cache.rows(), plain, row_values(is_k ? stored.k_new : stored.v_new, row.token, row.head),
        is_k ? call.scaled->k_descale : call.scaled->v_descale);
    if (!wrong.empty()) throw_wrong_row(tensor, row, is_changed ? wrong : "never written");
  });
}

}  // namespace

void take_appended(const Call& call, const Extents& extents, const GuardedTensors& tensors,
                   LogicalInputs& inputs) {
  for (const Tensor tensor : {Tensor::k, Tensor::v}) {
    if (call.scaled) {
      take_scaled_rows(call, extents, tensor, tensors, inputs.stored);
    } else {
      take_plain_rows(call, tensor, tensors[name_of(tensor)], inputs);
    }
  }
  if (call.scaled) dequantise_cache(call, inputs);
}

}  // namespace attnfuzz::attention
