#include "harness/attention/call_buffers.hpp"

#include <algorithm>
#include <cmath>

#include "harness/attention/rows.hpp"
#include "harness/attention/stages/appended.hpp"
#include "harness/attention/stages/stage_buffers.hpp"

namespace attnfuzz::attention {
namespace {

constexpr AttnfuzzDtype kFloat32 = passed_as(Dtype::fp32);

/// Fills the array with limits::kHugeIndex, and returns it.
std::span<std::int32_t> bad_indices(const PlacedTensor& array) {
  array.fill(limits::kHugeIndex & 0xff);
  return array.before<std::int32_t>();
}

/// Returns the lowest page id that no request uses, or 0 if the pool is full.
std::int32_t spare_page(const Call& call) {
  std::int32_t spare = 0;
  for (const std::int32_t page : sorted_pages(call)) spare += page == spare ? 1 : 0;
  return spare < call.placement.paging->pool_pages ? spare : 0;
}

/// The descales of Q, K or V, before any factor for a request.
std::vector<float> descales_of(const Call& call, std::size_t index) {
  if (call.fp8) return (*call.fp8).*kDescales[index];
  if (!call.scaled || !call.scaled->format.has_descale || index == 0) return {};
  return {index == 1 ? call.scaled->k_descale : call.scaled->v_descale};
}

RowMap rows_of(const Call& call, Tensor tensor) {
  return [&call, tensor](const Geometry& geometry, const RowVisitor& visit) {
    for_each_row(call, tensor, geometry, visit);
  };
}

/// Whether the call's elements take up at least half of the tensor's buffer, so that its gaps save little.
bool is_mostly_used(const Call& call, Tensor tensor, const Geometry& geometry) {
  const Extents own = extents_of(call);
  const std::int64_t tokens = is_cache(tensor) ? own.kv_rows : own.q_rows;
  return tensor != Tensor::mask &&
         2 * tokens * geometry.sizes[Axis::head] * geometry.sizes[Axis::column] >= geometry.span;
}

}  // namespace

CallBuffers::CallBuffers(Arena& arena, const Contract& contract, CallGroup group, bool may_use_gpu,
                         bool are_results_given)
    : contract_(contract),
      first_(group.front()),
      extents_(extents_of(group)),
      tensors_(arena, first_.placement.guard) {
  for (const Tensor tensor : tensors_of(first_))
    add_tensor(tensor, group, may_use_gpu && !has_stages(first_), are_results_given);
  const std::int64_t batch = extents_.batch;
  const Placement& placement = first_.placement;
  AttnfuzzCall& a = arguments_;
  a.cu_seqlens_q = add_array("cu_seqlens_q", kInt32, {batch + 1});
  a.cu_seqlens_k = add_array("cu_seqlens_k", kInt32, {batch + 1});
  a.seqused_k = add_array("seqused_k", kInt32, {batch});
  if (placement.unused_rows > 0) a.seqused_q = add_array("seqused_q", kInt32, {batch});
  if (placement.paging)
    a.block_table =
        add_array("block_table", kInt32, {batch, extents_.table_width}, placement.paging->table_pad);
  if (!first_.slopes.empty()) a.alibi_slopes = add_array("alibi_slopes", kFloat32, {first_.heads.q});
  if (first_.has_request_slopes())
    a.alibi_slopes = add_array("alibi_slopes", kFloat32, {batch, first_.heads.q});
  add_options();
  add_descales();
  add_stage_tensors(contract, group, tensors_, a);
  if (placement.cache)
    a.cache_layout =
        name_of(*placement.cache).data();  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal.
  a.max_seqlen_q = extents_.max_q_len;
  a.max_seqlen_k = extents_.max_kv_len;
  a.num_splits = placement.splits;
  a.in_graph = placement.launch == Launch::graph ? 1 : 0;
}

void CallBuffers::add_descales() {
  const std::array passed{&arguments_.q_descale, &arguments_.k_descale, &arguments_.v_descale};
  for (std::size_t i = 0; i < passed.size(); ++i) {
    const std::int64_t count = std::ssize(descales_of(first_, i));
    if (count == 0) continue;
    const bool per_request = first_.fp8 && first_.fp8->per_request;
    *passed[i] = {add_array(kDescaleNames[i], kFloat32, {count * (per_request ? extents_.batch : 1)}).data,
                  2,
                  kFloat32,
                  {extents_.batch, first_.heads.kv},
                  {per_request ? count : 0, count > 1 ? 1 : 0}};
  }
}

void CallBuffers::add_options() {
  Options options = first_.options;
  options.scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(first_.heads.qk_size)));
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const T& value = options.*option.member;
    auto& passed = option.slot(arguments_);
    if constexpr (Option<T, Slot>::kIsPerHead) {
      if (!value.empty()) passed = add_array(option.name, kFloat32, {std::ssize(value)});
    } else if constexpr (requires { *value; }) {
      passed = *value;
    } else {
      passed = static_cast<std::remove_reference_t<decltype(passed)>>(value);
    }
  });
}

void CallBuffers::add_tensor(Tensor tensor, CallGroup group, bool may_use_gpu, bool are_results_given) {
  const bool shared = shares_buffer(first_);
  const bool is_scaled = first_.scaled && is_cache(tensor);
  TensorSpec spec{name_of(tensor),
                  (tensor == Tensor::out || tensor == Tensor::lse) && !are_results_given,
                  is_scaled                    ? kUint8
                  : is_boolean(first_, tensor) ? kBool
                                               : passed_as(dtype_of(first_, tensor)),
                  geometry_of(first_, extents_, tensor),
                  std::max(contract_.alignment, 16),
                  tensor == Tensor::v && shared ? "k" : ""};
  spec.may_stay_on_gpu = may_use_gpu && tensor != Tensor::mask;
  if (spec.inside.empty() && spec.geometry.span * element_bytes(first_, tensor) > kDenseBytes &&
      !is_mostly_used(first_, tensor, spec.geometry)) {
    spec.used.emplace();
    for (const Call& call : group) {
      for (const Tensor held :
           tensor == Tensor::k && shared ? std::vector{tensor, Tensor::v} : std::vector{tensor}) {
        if (is_scaled) {
          ScaledCache(call, extents_, held).add_used_extents(call, false, *spec.used);
        } else {
          add_used_extents(call, held, geometry_of(first_, extents_, held), *spec.used);
        }
      }
    }
  }
  AttnfuzzCall& a = arguments_;
  const std::array passed{&a.q, &a.k, &a.v, &a.out, &a.lse, &a.mask, &a.k_new, &a.v_new};
  *passed.at(static_cast<std::size_t>(tensor)) = tensors_.add(std::move(spec)).passed;
}

AttnfuzzHostIndices CallBuffers::host_indices() const {
  const auto host = [&](const char* name) {
    const PlacedTensor* array = tensors_.find(name);
    return array != nullptr ? array->before<std::int32_t>().data() : nullptr;
  };
  return {host("cu_seqlens_q"), host("cu_seqlens_k"), host("seqused_k"), host("block_table"),
          host("seqused_q")};
}

void CallBuffers::prepare(const Call& call, const LogicalInputs& inputs) const {
  for (const Tensor tensor : tensors_of(call)) {
    const PlacedTensor& target = placed(tensor);
    if (call.scaled && is_cache(tensor)) {
      target.fill(static_cast<float>(scaled_filler(call.placement.unused)));
    } else if (!target.is_output) {
      target.fill(is_boolean(call, tensor) ? 1 : filler_value(call.placement.unused, dtype_of(call, tensor)));
    } else if (contract_.zeroed_output) {
      target.fill(0);
    } else {
      target.fill_unwritten();
    }
  }
  const auto write = [&](Tensor tensor, const DenseTensor& values) {
    placed(tensor).write(values, rows_of(call, tensor));
  };
  const StoredInputs& stored = inputs.stored;
  write(Tensor::q, call.rotary ? stored.q : inputs.q);
  if (!call.scaled) write(Tensor::k, inputs.k);
  if (!call.scaled && !call.v_in_k) write(Tensor::v, inputs.v);
  if (call.append) {
    write(Tensor::k_new, call.scaled || call.rotary ? stored.k_new : inputs.k);
    write(Tensor::v_new, call.scaled ? stored.v_new : inputs.v);
  }
  write_stage_tensors(call, extents_, inputs, tensors_);
  if (call.mask) write_mask(call, inputs.bias);
  write_lengths(call);
  if (call.placement.paging) write_table(call);
  write_floats(call, inputs);
}

void CallBuffers::give(const Call& call, const LogicalOutputs& outputs) const {
  placed(Tensor::out).write(outputs.out, rows_of(call, Tensor::out));
  placed(Tensor::lse).write(outputs.lse, rows_of(call, Tensor::lse));
}

void CallBuffers::write_mask(const Call& call, const DenseTensor& bias) const {
  if (bias.empty()) return;
  const Geometry& shape = placed(Tensor::mask).geometry;
  const Extents own = extents_of(call);
  const int element = element_bytes(call, Tensor::mask);
  const std::int64_t stride = shape.strides[Axis::column];
  std::byte* start = placed(Tensor::mask).buffer->before();
  for_each_row(call, Tensor::mask, shape, [&](const Row& row) {
    if (row.role != RowRole::used) return;
    const TensorView from = bias_of(call, own, bias, row.request);
    std::byte* target = start + row.offset * element;
    if (element > 1)
      return copy_columns(target, stride, from.address(row.index, row.head, 0), 1, bias.columns(), element);
    for (int key = 0; key < bias.columns(); ++key)
      target[key * stride] = from.at(row.index, row.head, key) == 0 ? std::byte{1} : std::byte{0};
  });
}

void CallBuffers::write_lengths(const Call& call) const {
  const std::span rows = bad_indices(tensors_["cu_seqlens_q"]);
  const std::span keys = bad_indices(tensors_["cu_seqlens_k"]);
  const std::span used = bad_indices(tensors_["seqused_k"]);
  rows[0] = keys[0] = 0;
  for (std::int64_t i = 0; i < extents_.batch; ++i) {
    used[i] = call.requests[i].kv_len;
    rows[i + 1] = rows[i] + call.requests[i].q_len + call.placement.unused_rows;
    keys[i + 1] = keys[i] + used[i];
  }
  if (call.placement.unused_rows > 0)
    std::ranges::transform(call.requests, bad_indices(tensors_["seqused_q"]).begin(), &Request::q_len);
}

void CallBuffers::write_table(const Call& call) const {
  const TablePadding kind = call.placement.paging->padding;
  const std::int32_t padding = kind == TablePadding::spare_page  ? spare_page(call)
                               : kind == TablePadding::minus_one ? -1
                                                                 : limits::kHugeIndex;
  const std::span table = bad_indices(tensors_["block_table"]);
  for (std::int64_t row = 0; row < extents_.batch; ++row) {
    const std::vector<std::int32_t>& pages = call.requests[row].pages;
    const std::int64_t expired = expired_pages(call, call.requests[row]);
    const auto entry = [&](std::int64_t i) {
      if (i >= expired) return i < std::ssize(pages) ? pages[i] : padding;
      if (call.placement.paging->expired == Expired::padding) return padding;
      return pages[expired + i % (std::ssize(pages) - expired)];
    };
    for (std::int64_t i = 0; i < extents_.table_width; ++i)
      table[row * arguments_.block_table.strides[0] + i] = entry(i);
  }
}

void CallBuffers::write_floats(const Call& call, const LogicalInputs& inputs) const {
  const auto write = [&](const char* name, const std::vector<float>& values) {
    const PlacedTensor* array = tensors_.find(name);
    if (array == nullptr) return;
    array->fill(filler_value(call.placement.unused, Dtype::fp32));
    std::ranges::copy(values, array->before<float>().begin());
  };
  std::vector<float> slopes = call.slopes;
  for (const Request& request : call.requests)
    slopes.insert(slopes.end(), request.slopes.begin(), request.slopes.end());
  write("alibi_slopes", slopes);
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if constexpr (Option<T, Slot>::kIsPerHead) write(option.name, call.options.*option.member);
  });
  for (std::size_t i = 0; i < kDescales.size(); ++i)
    write(kDescaleNames[i], call.fp8 && call.fp8->per_request ? inputs.descales[i] : descales_of(call, i));
}

LogicalOutputs CallBuffers::collect(const Call& call, LogicalInputs& inputs) const {
  if (call.append) take_appended(call, extents_, tensors_, inputs);
  const auto take = [&](const char* name, Tensor like) {
    const PlacedTensor* output = tensors_.find(name);
    return output != nullptr ? output->take(extents_of(call).q_rows, rows_of(call, like)) : DenseTensor();
  };
  LogicalOutputs outputs{
      take("out", Tensor::out), take("lse", Tensor::lse), {}, take("max_logits", Tensor::lse)};
  if (!contract_.conventions.sinks_in_lse && !call.options.sinks.empty())
    std::swap(outputs.lse, outputs.lse_of_keys);
  return outputs;
}

}  // namespace attnfuzz::attention
