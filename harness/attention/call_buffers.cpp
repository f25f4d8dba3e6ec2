#include "harness/attention/call_buffers.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include "harness/attention/rows.hpp"

namespace attnfuzz {
namespace {

constexpr AttnfuzzDtype kInt32{ATTNFUZZ_INT, 32, 1};
constexpr AttnfuzzDtype kFloat32{ATTNFUZZ_FLOAT, 32, 1};

/// As a length or a page id this leads far outside any buffer.
constexpr std::int32_t kBadIndex = 0x7f7f7f7f;

using Element = std::array<std::byte, 4>;

AttnfuzzDtype passed_dtype(const Call& call, Tensor tensor) {
  static constexpr std::array<std::uint8_t, names(Dtype{}).size()> kCodes{
      ATTNFUZZ_FLOAT, ATTNFUZZ_BFLOAT, ATTNFUZZ_FLOAT, ATTNFUZZ_E4M3, ATTNFUZZ_E5M2};
  if (is_boolean(call, tensor)) return {ATTNFUZZ_BOOL, 8, 1};
  const Dtype dtype = dtype_of(call, tensor);
  return {kCodes.at(static_cast<std::size_t>(dtype)), static_cast<std::uint8_t>(8 * bytes_of(dtype)), 1};
}

Role descale_role(std::size_t index) {
  return static_cast<Role>(static_cast<std::size_t>(Role::q_descale) + index);
}

void fill_with(Buffer& buffer, Dtype dtype, float value) {
  Element element{};
  store(dtype, value, element.data());
  buffer.fill({element.data(), static_cast<std::size_t>(bytes_of(dtype))});
}

template <class T>
void put_at(Buffer& buffer, std::int64_t index, T value) {
  std::memcpy(buffer.before() + index * sizeof value, &value, sizeof value);
}

void copy_columns(std::byte* target, std::int64_t target_stride, const std::byte* source,
                  std::int64_t source_stride, std::int64_t columns, int element) {
  if (target_stride == 1 && source_stride == 1) {
    std::memcpy(target, source, columns * element);
    return;
  }
  for (std::int64_t c = 0; c < columns; ++c) {
    std::memcpy(target + c * target_stride * element, source + c * source_stride * element, element);
  }
}

/// The lowest id that no request uses, or 0 if the pool is full.
std::int32_t spare_page(const Call& call) {
  std::vector<std::int32_t> used;
  for (const Request& request : call.requests)
    used.insert(used.end(), request.pages.begin(), request.pages.end());
  std::sort(used.begin(), used.end());
  std::int32_t spare = 0;
  for (const std::int32_t page : used) spare += page == spare ? 1 : 0;
  return spare < call.placement.paging->pool_pages ? spare : 0;
}

}  // namespace

Element unwritten_mark(Dtype dtype) {
  static constexpr std::array<std::uint32_t, 3> marks{0x7dad7dadU, 0x7fad7fadU, 0x7fadadadU};
  return std::bit_cast<Element>(marks.at(static_cast<std::size_t>(dtype)));
}

float filler_value(Filler filler, Dtype dtype) {
  switch (filler) {
    case Filler::loud: return saturated(dtype, 1000);
    case Filler::nan: return std::numeric_limits<float>::quiet_NaN();
    case Filler::infinity: return std::numeric_limits<float>::infinity();
    case Filler::huge: break;
  }
  return static_cast<float>(largest_finite(dtype));
}

bool is_unwritten(Dtype dtype, const std::byte* element) {
  const Element mark = unwritten_mark(dtype);
  return std::equal(mark.begin(), mark.begin() + bytes_of(dtype), element,
                    [](std::byte a, std::byte b) { return a == b; });
}

CallBuffers::CallBuffers(Arena& arena, const Contract& contract, CallGroup group)
    : arena_(arena), contract_(contract), first_(group.front()), extents_(extents_of(group)) {
  for (const Tensor tensor : tensors_of(first_)) {
    geometries_.at(static_cast<std::size_t>(tensor)) = geometry_of(first_, extents_, tensor);
  }
  for (const Tensor tensor : tensors_of(first_)) add_tensor(tensor, group);

  const std::int64_t batch = extents_.batch;
  const int heads = first_.heads.q;
  AttnfuzzCall& a = arguments_;
  a.cu_seqlens_q = add_array(Role::cu_seqlens_q, kInt32, {batch + 1});
  a.cu_seqlens_k = add_array(Role::cu_seqlens_k, kInt32, {batch + 1});
  a.seqused_k = add_array(Role::seqused_k, kInt32, {batch});
  if (const auto& paging = first_.placement.paging) {
    a.block_table = add_array(Role::block_table, kInt32, {batch, extents_.table_width}, paging->table_pad);
  }
  if (!first_.slopes.empty()) a.alibi_slopes = add_array(Role::alibi_slopes, kFloat32, {heads});
  if (first_.has_request_slopes()) a.alibi_slopes = add_array(Role::alibi_slopes, kFloat32, {batch, heads});
  const Options& options = first_.options;
  if (!options.sinks.empty()) a.sinks = add_array(Role::sinks, kFloat32, {heads});
  if (first_.fp8) add_descales(*first_.fp8);

  a.chunk = options.chunk;
  if (const auto& cache = first_.placement.cache)
    a.cache_layout = names(*cache).at(static_cast<std::size_t>(*cache));
  a.max_seqlen_q = extents_.max_q_len;
  a.max_seqlen_k = extents_.max_kv_len;
  a.softmax_scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(first_.heads.qk_size)));
  a.softcap = options.softcap;
  a.causal = options.causal ? 1 : 0;
  a.top_left = options.alignment == Alignment::top_left ? 1 : 0;
  a.window_left = options.window_left;
  a.window_right = options.window_right;
  a.temperature_len = options.temperature_len;
  a.num_splits = first_.placement.splits;
  a.in_graph = first_.placement.launch == Launch::graph ? 1 : 0;
}

Buffer& CallBuffers::buffer(Tensor tensor) {
  return buffer(tensor == Tensor::v && shares_buffer(first_) ? Role::k : static_cast<Role>(tensor));
}

void CallBuffers::add_tensor(Tensor tensor, CallGroup group) {
  const Geometry& shape = geometry(tensor);
  const int element = element_bytes(first_, tensor);
  const bool fused = shares_buffer(first_);
  if (tensor != Tensor::v || !fused) {
    BufferShape wanted{static_cast<Role>(tensor), shape.span * element, std::max(contract_.alignment, 16),
                       first_.placement.guard};
    for (const Call& call : wanted.bytes > kDenseBytes ? group : CallGroup{}) {
      add_used_extents(call, tensor, shape, wanted.used);
      if (tensor == Tensor::k && fused) add_used_extents(call, Tensor::v, geometry(Tensor::v), wanted.used);
    }
    buffers_.at(static_cast<std::size_t>(tensor)).emplace(arena_, wanted);
  }
  AttnfuzzCall& a = arguments_;
  AttnfuzzTensor& passed = *std::array{&a.q, &a.k, &a.v, &a.out, &a.lse, &a.mask, &a.k_new, &a.v_new}.at(
      static_cast<std::size_t>(tensor));
  passed.data = buffer(tensor).device() + shape.offset * element;
  passed.dtype = passed_dtype(first_, tensor);
  for (const Axis axis : shape.axes) {
    const bool grouped = axis == Axis::column && shape.group > 0;
    if (grouped) {
      passed.shape[passed.ndim] = shape.sizes[axis] / shape.group;
      passed.strides[passed.ndim++] = shape.group_stride;
    }
    passed.shape[passed.ndim] = grouped ? shape.group : shape.sizes[axis];
    passed.strides[passed.ndim++] = shape.strides[axis];
  }
}

void CallBuffers::add_descales(const Fp8& fp8) {
  const std::array targets{&arguments_.q_descale, &arguments_.k_descale, &arguments_.v_descale};
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const std::int64_t count = std::ssize(fp8.*kDescales[i]);
    if (count == 0) continue;
    *targets[i] = {add_array(descale_role(i), kFloat32, {count}).data,
                   2,
                   kFloat32,
                   {extents_.batch, first_.heads.kv},
                   {0, count > 1 ? 1 : 0}};
  }
}

AttnfuzzTensor CallBuffers::add_array(Role role, AttnfuzzDtype dtype,
                                      std::initializer_list<std::int64_t> shape, std::int64_t row_pad) {
  AttnfuzzTensor passed{.ndim = static_cast<std::int32_t>(shape.size()), .dtype = dtype};
  std::copy(shape.begin(), shape.end(), passed.shape);
  const std::int64_t rows = passed.ndim == 2 ? passed.shape[0] : 1;
  const std::int64_t width = passed.shape[passed.ndim - 1];
  passed.strides[0] = width + row_pad;
  passed.strides[passed.ndim - 1] = 1;
  const std::int64_t span = rows == 0 ? 0 : (rows - 1) * (width + row_pad) + width;
  const BufferShape wanted{
      role, 4 * span, std::max(contract_.index_alignment, 4), first_.placement.guard, {{0, 4 * span}}};
  passed.data = buffers_.at(static_cast<std::size_t>(role)).emplace(arena_, wanted).device();
  return passed;
}

AttnfuzzHostIndices CallBuffers::host_indices() const {
  const auto host = [&](Role role) {
    const auto& held = buffers_.at(static_cast<std::size_t>(role));
    return held ? reinterpret_cast<const std::int32_t*>(held->before()) : nullptr;
  };
  return {host(Role::cu_seqlens_q), host(Role::cu_seqlens_k), host(Role::seqused_k), host(Role::block_table)};
}

void CallBuffers::prepare(const Call& call, const LogicalInputs& inputs) {
  for (const Tensor tensor : tensors_of(call)) {
    const Dtype dtype = dtype_of(call, tensor);
    if (is_boolean(call, tensor)) {
      buffer(tensor).fill(std::array{std::byte{1}});
    } else if (tensor != Tensor::out && tensor != Tensor::lse) {
      fill_with(buffer(tensor), dtype, filler_value(call.placement.unused, dtype));
    } else {
      buffer(tensor).fill(contract_.zeroed_output ? Element{} : unwritten_mark(dtype));
    }
  }
  write_input(call, Tensor::q, inputs.q);
  write_input(call, Tensor::k, inputs.k);
  if (!call.v_in_k) write_input(call, Tensor::v, inputs.v);
  if (call.append) {
    write_input(call, Tensor::k_new, inputs.k);
    write_input(call, Tensor::v_new, inputs.v);
  }
  if (call.mask) write_mask(call, inputs.bias);
  write_lengths(call);
  if (call.placement.paging) write_table(call);
  write_floats(call);
}

void CallBuffers::write_input(const Call& call, Tensor tensor, const DenseTensor& values) {
  const Geometry& shape = geometry(tensor);
  const int element = bytes_of(values.dtype());
  const std::int64_t run = shape.group > 0 ? shape.group : values.columns();
  std::byte* start = buffer(tensor).before();
  for_each_row(call, tensor, shape, [&](const Row& row) {
    if (row.role != RowRole::used) return;
    for (std::int64_t first = 0; first < values.columns(); first += run) {
      copy_columns(start + (row.offset + shape.column_offset(first)) * element, shape.strides[Axis::column],
                   values.row(row.token, row.head) + first * element, 1, run, element);
    }
  });
}

void CallBuffers::write_mask(const Call& call, const DenseTensor& bias) {
  if (bias.empty()) return;
  const Geometry& shape = geometry(Tensor::mask);
  const Extents own = extents_of(call);
  const int element = element_bytes(call, Tensor::mask);
  const std::int64_t stride = shape.strides[Axis::column];
  for_each_row(call, Tensor::mask, shape, [&](const Row& row) {
    if (row.role != RowRole::used) return;
    const TensorView from = bias_of(call, own, bias, row.request);
    std::byte* target = buffer(Tensor::mask).before() + row.offset * element;
    if (element > 1)
      return copy_columns(target, stride, from.address(row.index, row.head, 0), 1, bias.columns(), element);
    for (int key = 0; key < bias.columns(); ++key)
      target[key * stride] = from.at(row.index, row.head, key) == 0 ? std::byte{1} : std::byte{0};
  });
}

void CallBuffers::write_lengths(const Call& call) {
  for (const Role role : {Role::cu_seqlens_q, Role::cu_seqlens_k, Role::seqused_k})
    buffer(role).fill(std::bit_cast<Element>(kBadIndex));
  std::int32_t rows = 0;
  std::int32_t keys = 0;
  for (std::int64_t i = 0; i <= extents_.batch; ++i) {
    put_at(buffer(Role::cu_seqlens_q), i, rows);
    put_at(buffer(Role::cu_seqlens_k), i, keys);
    if (i == extents_.batch) break;
    put_at(buffer(Role::seqused_k), i, call.requests[i].kv_len);
    rows += call.requests[i].q_len;
    keys += call.requests[i].kv_len;
  }
}

void CallBuffers::write_table(const Call& call) {
  const TablePadding kind = call.placement.paging->padding;
  const std::int32_t padding = kind == TablePadding::spare_page  ? spare_page(call)
                               : kind == TablePadding::minus_one ? -1
                                                                 : kBadIndex;
  Buffer& table = buffer(Role::block_table);
  table.fill(std::bit_cast<Element>(kBadIndex));
  for (std::int64_t row = 0; row < extents_.batch; ++row) {
    const std::vector<std::int32_t>& pages = call.requests[row].pages;
    const std::int64_t expired = expired_pages(call, call.requests[row]);
    const auto entry = [&](std::int64_t i) {
      if (i >= expired) return i < std::ssize(pages) ? pages[i] : padding;
      if (call.placement.paging->expired == Expired::padding) return padding;
      return pages[expired + i % (std::ssize(pages) - expired)];
    };
    for (std::int64_t i = 0; i < extents_.table_width; ++i)
      put_at(table, row * arguments_.block_table.strides[0] + i, entry(i));
  }
}

void CallBuffers::write_floats(const Call& call) {
  const auto write = [&](Role role, const std::vector<float>& values) {
    if (!buffers_.at(static_cast<std::size_t>(role))) return;
    fill_with(buffer(role), Dtype::fp32, filler_value(call.placement.unused, Dtype::fp32));
    for (std::int64_t i = 0; i < std::ssize(values); ++i) put_at(buffer(role), i, values[i]);
  };
  std::vector<float> slopes = call.slopes;
  for (const Request& request : call.requests)
    slopes.insert(slopes.end(), request.slopes.begin(), request.slopes.end());
  write(Role::alibi_slopes, slopes);
  write(Role::sinks, call.options.sinks);
  for (std::size_t i = 0; call.fp8 && i < kDescales.size(); ++i)
    write(descale_role(i), (*call.fp8).*kDescales[i]);
}

void CallBuffers::upload() const {
  std::vector<Copy> copies;
  for (const auto& held : buffers_) {
    if (held) held->add_uploads(copies);
  }
  arena_.device().upload(copies);
}

void CallBuffers::download() const {
  std::vector<Copy> copies;
  for (const auto& held : buffers_) {
    if (held) held->add_downloads(copies);
  }
  arena_.device().download(copies);
}

/// Puts back what the elements held before, so that any difference left in the buffer is a stray write. That
/// includes rows of padding, which a subject may do with as it likes.
DenseTensor CallBuffers::take_output(const Call& call, Tensor tensor) {
  const Geometry& shape = geometry(tensor);
  const std::int64_t tokens = extents_of(call).q_rows;
  const auto columns = static_cast<int>(shape.sizes[Axis::column]);
  const std::int64_t stride = shape.strides[Axis::column];
  DenseTensor values(dtype_of(call, tensor), tokens, call.heads.q, columns);
  const int element = bytes_of(values.dtype());
  const Buffer& held = buffer(tensor);
  for_each_row(call, tensor, shape, [&](const Row& row) {
    std::byte* written = held.after() + row.offset * element;
    if (row.role == RowRole::used)
      copy_columns(values.row(row.token, row.head), 1, written, stride, columns, element);
    copy_columns(written, stride, held.before() + row.offset * element, stride, columns, element);
  });
  return values;
}

/// Like take_output(), puts back what the slots held before.
void CallBuffers::take_appended(const Call& call, Tensor tensor, const DenseTensor& values) {
  const Geometry& shape = geometry(tensor);
  const Dtype dtype = values.dtype();
  const int element = bytes_of(dtype);
  const Buffer& held = buffer(tensor);
  for_each_row(call, tensor, shape, [&](const Row& row) {
    if (row.role != RowRole::to_append) return;
    std::byte* written = held.after() + row.offset * element;
    const std::byte* before = held.before() + row.offset * element;
    for (std::int64_t column = 0; column < values.columns(); ++column) {
      const std::int64_t at = shape.column_offset(column) * element;
      const float got = load(dtype, written + at);
      const float wanted = load(dtype, values.row(row.token, row.head) + column * element);
      const bool untouched = std::memcmp(written + at, before + at, element) == 0;
      std::memcpy(written + at, before + at, element);
      if (got == wanted) continue;
      throw SubjectFault{
          Fault::wrong_cache,
          fmt::format("{} of request {}, position {}, head {}, column {}: {}, and the new value is {}",
                      name_of(tensor), row.request, row.index, row.head, column,
                      untouched ? "never written" : fmt::format("got {}", got), wanted)};
    }
  });
}

LogicalOutputs CallBuffers::collect(const Call& call, const LogicalInputs& inputs) {
  if (call.append) {
    take_appended(call, Tensor::k, inputs.k);
    take_appended(call, Tensor::v, inputs.v);
  }
  LogicalOutputs outputs{take_output(call, Tensor::out)};
  if (call.placement.with_lse) outputs.lse = take_output(call, Tensor::lse);
  return outputs;
}

void CallBuffers::check_the_rest() const {
  for (const auto& held : buffers_) {
    const auto change = held ? held->first_change() : std::nullopt;
    if (!change) continue;
    const bool output = held->role() == Role::out || held->role() == Role::lse;
    throw SubjectFault{output ? Fault::stray_write : Fault::changed_input,
                       fmt::format("byte {} of the buffer of {} changed{}", *change, name_of(held->role()),
                                   output ? ", and no element lies there" : "")};
  }
}

}  // namespace attnfuzz
