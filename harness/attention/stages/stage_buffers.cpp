#include "harness/attention/stages/stage_buffers.hpp"

#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

const char* scale_name(Tensor tensor) { return tensor == Tensor::k ? "k_scale" : "v_scale"; }

Geometry contiguous(std::initializer_list<std::pair<Axis, std::int64_t>> shape) {
  std::vector<Axis> axes;
  PerAxis sizes;
  std::ranges::fill(sizes.values, 1);
  for (const auto& [axis, size] : shape) sizes[axes.emplace_back(axis)] = size;
  return lay_out({}, axes, sizes);
}

bool has_packed_lists(const Call& call) {
  return call.placement.form == Form::thd && !call.lists->has_blocks();
}

void add_lists(const Contract& contract, const Call& call, const Extents& extents, GuardedTensors& tensors,
               AttnfuzzCall& arguments) {
  using enum Axis;
  const KeyLists& lists = *call.lists;
  const bool is_packed = has_packed_lists(call);
  const std::int64_t count =
      is_packed ? packed_rows(call.placement, extents) : ceil_div(extents.max_q_len, lists.block.rows);
  const auto add = [&](const char* name, Geometry geometry) {
    return tensors.add({name, false, kInt32, std::move(geometry), contract.index_alignment}).passed;
  };
  arguments.indices =
      add("indices", is_packed ? contiguous({{token, count}, {column, lists.width}})
                               : contiguous({{batch, extents.batch}, {token, count}, {column, lists.width}}));
  if (lists.lengths != ListLengths::none) {
    arguments.topk_length =
        add("topk_length",
            is_packed ? contiguous({{token, count}}) : contiguous({{batch, extents.batch}, {token, count}}));
  }
  if (!call.placement.with_max_logits) return;
  Call plain{.heads = call.heads, .placement = call.placement};
  plain.placement.lse = {};
  arguments.max_logits =
      tensors.add({"max_logits", true, passed_as(Dtype::fp32), geometry_of(plain, extents, Tensor::lse)})
          .passed;
}

void add_scales(CallGroup group, const Extents& extents, GuardedTensors& tensors, AttnfuzzCall& arguments) {
  const Call& first = group.front();
  const ScaledFormat& format = first.scaled->format;
  const auto named = std::ranges::find(kNamedFormats, format, &NamedFormat::format);
  arguments.scaled = {named != kNamedFormats.end() ? named->name : "",
                      static_cast<int>(format.code),
                      format.block,
                      static_cast<int>(format.scale),
                      static_cast<int>(format.place),
                      format.wide_columns,
                      format.powers_of_two ? 1 : 0};
  if (!format.has_scale_tensor()) return;
  const std::array types{passed_as(Dtype::fp32), passed_as(Dtype::fp16), passed_as(Dtype::e4m3), kUint8};
  const auto add = [&](Tensor tensor) {
    const ScaledCache cache(first, extents, tensor);
    TensorSpec spec{scale_name(tensor), false, types.at(static_cast<std::size_t>(format.scale)),
                    cache.scale_geometry()};
    if (spec.geometry.span * bytes_of(format.scale) > kDenseBytes) {
      spec.used.emplace();
      for (const Call& call : group) cache.add_used_extents(call, true, *spec.used);
    }
    return tensors.add(std::move(spec)).passed;
  };
  arguments.k_scale = add(Tensor::k);
  arguments.v_scale = first.v_in_k ? arguments.k_scale : add(Tensor::v);
}

void write_lists(const Call& call, const GuardedTensors& tensors) {
  const KeyLists& lists = *call.lists;
  const PlacedTensor& indices = tensors["indices"];
  const PlacedTensor* lengths = tensors.find("topk_length");
  // A kernel may well compute the rows of padding, so their lists are empty.
  indices.fill(0xff);
  if (lengths != nullptr) lengths->fill(0);
  const PerAxis& slots = tensors["k"].geometry.sizes;
  const auto& paging = call.placement.paging;
  std::int64_t first_list = 0;
  std::int64_t first_key = 0;
  for (const Request& request : call.requests) {
    const std::int64_t past_end = lists.has_blocks() ? ceil_div(request.kv_len, lists.block.keys)
                                                     : slots[Axis::token] * (paging ? paging->pool_pages : 1);
    const std::array<std::int64_t, 4> invalid{-1, past_end, limits::kHugeIndex, -limits::kHugeIndex};
    const auto passed = [&](int entry) -> std::int64_t {
      if (entry == KeyList::kInvalid) return invalid.at(static_cast<std::size_t>(lists.invalid));
      if (lists.has_blocks() || request.kv_len == 0) return entry;
      if (!paging) return first_key + entry;
      return std::int64_t{request.pages[entry / paging->page_size]} * paging->page_size +
             entry % paging->page_size;
    };
    for (int index = 0; index < lists_of(lists, request); ++index) {
      const KeyList list = key_list(call, request, index);
      std::ranges::transform(list.entries,
                             &indices.before<std::int32_t>()[(first_list + index) * lists.width],
                             [&](int entry) { return static_cast<std::int32_t>(passed(entry)); });
      if (lengths != nullptr) lengths->before<std::int32_t>()[first_list + index] = list.length;
    }
    first_list += has_packed_lists(call) ? request.q_len + call.placement.unused_rows
                                         : indices.geometry.sizes[Axis::token];
    first_key += call.placement.form == Form::thd ? request.kv_len : 0;
  }
}

void write_scaled_rows(const Call& call, const Extents& extents, Tensor tensor,
                       std::span<const std::byte> stored, const GuardedTensors& tensors) {
  if (const PlacedTensor* scales = tensors.find(scale_name(tensor)))
    scales->buffer->fill({static_cast<std::uint32_t>(scaled_filler(call.placement.unused)), 1});
  const ScaledCache cache(call, extents, tensor);
  for_each_row(call, tensor, tensors[name_of(tensor)].geometry, [&](const Row& row) {
    if (row.role != RowRole::used) return;
    const std::byte* plain = &stored[(row.token * call.heads.kv + row.head) * cache.rows().plain_bytes()];
    cache.for_each_run(row, [&](const ScaledCache::Run& run) {
      std::memcpy(buffer_of(tensors, tensor, run).before() + run.offset, plain + run.plain, run.bytes);
    });
  });
}

void write_tables(const Call& call, const GuardedTensors& tensors) {
  for (const auto& [name, part] : {std::pair{"rotary_cos", &Turn2d::cos}, {"rotary_sin", &Turn2d::sin}}) {
    const PlacedTensor& table = tensors[name];
    table.fill(filler_value(call.placement.unused, call.dtype));
    const int pairs = call.rotary->size / 2;
    for (std::int64_t n = 0; n < table.geometry.span; ++n) {
      store(call.dtype, table_entry(*call.rotary, call.dtype, n / pairs, static_cast<int>(n % pairs)).*part,
            table.buffer->before() + n * table.element());
    }
  }
}

}  // namespace

Buffer& buffer_of(const GuardedTensors& tensors, Tensor tensor, const ScaledCache::Run& run) {
  return *tensors[run.is_in_scale_tensor ? scale_name(tensor) : name_of(tensor)].buffer;
}

void add_stage_tensors(const Contract& contract, CallGroup group, GuardedTensors& tensors,
                       AttnfuzzCall& arguments) {
  const Call& call = group.front();
  const Placement& placement = call.placement;
  const Extents extents = extents_of(group);
  const ListBlock block = call.lists ? call.lists->block : ListBlock{};
  arguments.block_rows = block.rows;
  arguments.block_keys = block.keys;
  if (call.lists) add_lists(contract, call, extents, tensors, arguments);
  if (call.scaled) add_scales(group, extents, tensors, arguments);
  const auto per_request = [&](const char* name) {
    return tensors.add_array(name, kInt32, {extents.batch}, contract.index_alignment).passed;
  };
  if (placement.spare_requests > 0) arguments.cache_batch_idx = per_request("cache_batch_idx");
  if (placement.left_pad > 0) arguments.cache_leftpad = per_request("cache_leftpad");
  if (!call.rotary) return;
  // FlashAttention wants a position for every key that a request has room for.
  const std::int64_t positions = placement.paging
                                     ? extents.table_width * placement.paging->page_size
                                     : placement.left_pad + extents.max_kv_len + placement.spare_keys;
  const Geometry table = contiguous({{Axis::token, positions}, {Axis::column, call.rotary->size / 2}});
  arguments.rotary_cos = tensors.add({"rotary_cos", false, passed_as(call.dtype), table}).passed;
  arguments.rotary_sin = tensors.add({"rotary_sin", false, passed_as(call.dtype), table}).passed;
  arguments.rotary_interleaved = call.rotary->interleaved ? 1 : 0;
}

void write_stage_tensors(const Call& call, const Extents& extents, const LogicalInputs& inputs,
                         const GuardedTensors& tensors) {
  if (call.lists) write_lists(call, tensors);
  if (call.placement.with_max_logits) tensors["max_logits"].fill_unwritten();
  if (call.scaled) write_scaled_rows(call, extents, Tensor::k, inputs.stored.k, tensors);
  if (call.scaled && !call.v_in_k) write_scaled_rows(call, extents, Tensor::v, inputs.stored.v, tensors);
  if (call.rotary) write_tables(call, tensors);
  const auto per_request = [&](const char* name, const auto& value_of) {
    const PlacedTensor* array = tensors.find(name);
    if (array == nullptr) return;
    array->fill(limits::kHugeIndex & 0xff);
    for (std::int64_t r = 0; r < extents.batch; ++r)
      array->before<std::int32_t>()[r] = static_cast<std::int32_t>(value_of(r));
  };
  per_request("cache_batch_idx",
              [&](std::int64_t r) { return cache_row_of(call.placement, extents.batch, r); });
  per_request("cache_leftpad", [&](std::int64_t r) { return left_pad_of(call.placement, r); });
}

}  // namespace attnfuzz::attention
