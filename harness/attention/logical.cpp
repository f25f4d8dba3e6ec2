#include "harness/attention/logical.hpp"

#include <algorithm>
#include <cmath>

#include "harness/attention/stages/stored_values.hpp"
#include "problem/attention/validate.hpp"

namespace attnfuzz {
namespace {

constexpr std::int64_t kLargeTensor = 1 << 20;

DenseTensor make_tensor(const Call& call, Tensor tensor, std::span<const RowId> tokens, Generator for_large) {
  const auto [heads, size] = row_shape(call, tensor);
  if (for_large != nullptr && !call.v_in_k && std::ssize(tokens) * heads * size >= kLargeTensor) {
    if (std::optional<DenseTensor> made = for_large(call, tensor, tokens)) return *std::move(made);
  }
  DenseTensor made(dtype_of(call, tensor), std::ssize(tokens), heads, size);
  const auto fill = tensor == Tensor::q ? fill_q : tensor == Tensor::k ? fill_k : fill_v;
  std::array<float, limits::kHeadSize> scratch;
  const std::span columns(scratch.data(), size);
  // If V is all of K, its last columns still have to make the scores.
  const int latent = call.heads.v_size < size ? call.heads.v_size : size - std::max(size / 8, 1);
  for (std::int64_t token = 0; token < std::ssize(tokens); ++token) {
    RowId id = tokens[token];
    for (int head = 0; head < heads; ++head) {
      id.head = call.broadcast_kv && tensor != Tensor::q ? 0 : head;
      if (call.v_in_k && tensor != Tensor::v) {
        (tensor == Tensor::q ? fill_absorbed_q : fill_absorbed_k)(call.values, id, latent, columns);
      } else {
        fill(call.values, id, columns);
      }
      store_saturating(made.dtype(), columns, made.row(token, head));
    }
  }
  return made;
}

DenseTensor make_bias(const Call& call, const Extents& extents) {
  const auto stored = [&](Axis axis, std::int64_t size) {
    return static_cast<int>(call.mask->broadcast.has(axis) ? std::min<std::int64_t>(size, 1) : size);
  };
  const int requests = stored(Axis::batch, extents.batch);
  const int rows = stored(Axis::token, extents.max_q_len);
  const int heads = stored(Axis::head, call.heads.q);
  const Dtype dtype = dtype_of(call, Tensor::mask);
  DenseTensor bias(dtype, std::int64_t{requests} * rows, heads, stored(Axis::column, extents.max_kv_len));
  for (std::int64_t token = 0; token < std::int64_t{requests} * rows; ++token) {
    for (int head = 0; head < heads; ++head) {
      const MaskRow mask =
          mask_row(call, extents, call.requests[token / rows], head, static_cast<int>(token % rows));
      std::byte* target = bias.row(token, head);
      for (int key = 0; key < bias.columns(); ++key, target += bytes_of(dtype))
        store(dtype, mask.value(key, dtype), target);
    }
  }
  return bias;
}

}  // namespace

std::pair<int, int> row_shape(const Call& call, Tensor tensor) {
  return {tensor == Tensor::q ? call.heads.q : call.heads.kv,
          tensor == Tensor::v ? call.heads.v_size : call.heads.qk_size};
}

LogicalInputs make_inputs(const Call& call, Generator for_large) {
  std::vector<RowId> queries;
  std::vector<RowId> keys;
  keys.reserve(extents_of(call).kv_rows);
  for (const Request& request : call.requests) {
    for (int index = request.kv_len - request.q_len; index < request.kv_len; ++index)
      queries.push_back({request.sequence, request.position_at(index)});
    for (int index = 0; index < request.kv_len; ++index) {
      const std::int64_t position = request.position_at(index);
      keys.push_back({request.sequence_at(position), position});
    }
  }
  if (has_stages(call)) for_large = nullptr;
  LogicalInputs inputs{make_tensor(call, Tensor::q, queries, for_large),
                       make_tensor(call, Tensor::k, keys, for_large),
                       make_tensor(call, Tensor::v, keys, for_large)};
  if (call.mask) inputs.bias = make_bias(call, extents_of(call));
  spread_descales(call, inputs);
  if (call.scaled) quantise_cache(call, keys, inputs);
  if (call.rotary) turn_back_inputs(call, inputs);
  if (call.v_in_k && call.heads.v_size == call.heads.qk_size) inputs.v = inputs.k;
  return inputs;
}

void spread_descales(const Call& call, LogicalInputs& inputs) {
  for (std::size_t i = 0; call.fp8 && call.fp8->per_request && i < kDescales.size(); ++i) {
    inputs.descales[i].clear();
    for (const Request& request : call.requests) {
      for (const float descale : (*call.fp8).*kDescales[i])
        inputs.descales[i].push_back(descale * call.fp8->factor_of(request));
    }
  }
}

Call with_own_scores(Call call, const OwnScoresFor& own_scores, LogicalInputs& inputs) {
  const Extents extents = extents_of(call);
  const OwnScores own = own_scores({extents.batch, extents.max_q_len, call.heads.q, extents.max_kv_len});
  const float scale = call.options.scale.value_or(static_cast<float>(1 / std::sqrt(call.heads.qk_size)));
  if (own.gain != 1) call.options.scale = static_cast<float>(scale * own.gain);
  call.options.softcap = static_cast<float>(own.cap);
  call.mask = Mask{.type = MaskType::fp32};
  for (std::size_t i = 0; const Axis axis : {Axis::batch, Axis::token, Axis::head, Axis::column})
    call.mask->broadcast.set(axis, own.shape.at(i++) == 1);
  const auto [requests, rows, heads, keys] = own.shape;
  inputs.bias = DenseTensor(Dtype::fp32, requests * rows, static_cast<int>(heads), static_cast<int>(keys));
  std::ranges::copy(std::as_bytes(std::span(own.bias)), inputs.bias.row(0, 0));
  return call;
}

LogicalInputs with_copied_keys(LogicalInputs inputs) {
  for (DenseTensor* tensor : {&inputs.k, &inputs.v}) {
    if (!tensor->is_on_gpu()) continue;
    const std::span<const std::byte> bytes = tensor->bytes();
    DenseTensor copy(tensor->dtype(), std::ssize(bytes) / (tensor->row(1, 0) - tensor->row(0, 0)),
                     tensor->heads(), tensor->columns());
    std::ranges::copy(bytes, copy.row(0, 0));
    *tensor = std::move(copy);
  }
  return inputs;
}

TensorView bias_of(const Call& call, const Extents& extents, const DenseTensor& bias, std::int64_t request) {
  const EnumSet<Axis> broadcast = call.mask->broadcast;
  const std::int64_t rows = broadcast.has(Axis::token) ? std::min(extents.max_q_len, 1) : extents.max_q_len;
  TensorView view = bias.from(broadcast.has(Axis::batch) ? 0 : request * rows);
  if (broadcast.has(Axis::token)) view.token_stride = 0;
  if (broadcast.has(Axis::head)) view.head_stride = 0;
  if (broadcast.has(Axis::column)) view.column_stride = 0;
  return view;
}

std::vector<oracle::RequestInputs> views_of(const Call& call, const LogicalInputs& inputs) {
  const Extents extents = extents_of(call);
  std::vector<oracle::RequestInputs> views;
  std::int64_t q_token = 0;
  std::int64_t kv_token = 0;
  for (const Request& request : call.requests) {
    views.push_back({request.q_len, request.kv_len, inputs.q.from(q_token), inputs.k.from(kv_token),
                     inputs.v.from(kv_token), call.slopes_of(request)});
    if (call.mask) views.back().bias = bias_of(call, extents, inputs.bias, std::ssize(views) - 1);
    const auto descales = [&](std::size_t i) {
      const std::span<const float> all = (*call.fp8).*kDescales[i];
      return call.fp8->per_request
                 ? std::span(inputs.descales[i]).subspan((views.size() - 1) * all.size(), all.size())
                 : all;
    };
    if (call.fp8) views.back().descales = {descales(0), descales(1), descales(2)};
    if (call.scaled && call.scaled->format.has_descale)
      views.back().descales = {{}, {&call.scaled->k_descale, 1}, {&call.scaled->v_descale, 1}};
    q_token += request.q_len;
    kv_token += request.kv_len;
  }
  return views;
}

std::vector<oracle::RequestOutputs> views_of(const Call& call, const LogicalOutputs& outputs) {
  std::vector<oracle::RequestOutputs> views;
  std::int64_t token = 0;
  for (const Request& request : call.requests) {
    views.push_back({outputs.out.from(token), outputs.lse.empty() ? TensorView{} : outputs.lse.from(token)});
    token += request.q_len;
  }
  return views;
}

}  // namespace attnfuzz
