#include "batch.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "fp8_codes.hpp"
#include "oracle/attention/judge.hpp"

namespace attnfuzz::kernels::testing {
namespace {

constexpr std::byte kPoison{0xff};

std::vector<std::byte> poison(std::size_t bytes) {
  std::vector<std::byte> result(bytes, kPoison);
  return result;
}

template <class Void>
Tensor<Void> tensor_at(Void* data, const TensorView& strides, int page_size = 0) {
  return {data, strides.token_stride, strides.head_stride, strides.column_stride,
          page_size * strides.token_stride};
}

std::size_t written_elements(const std::vector<std::byte>& bytes, std::size_t size) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < bytes.size(); i += size)
    count += bytes[i + size - 1] != kPoison || bytes[i + size - 2] != kPoison;
  return count;
}

/// Tensors 0, 1 and 2 are Q, K and V. With so few bits, products of these and the inputs are exact.
float descale_of(int tensor, int request, int kv_head) {
  return static_cast<float>(3 + (5 * tensor + 3 * request + kv_head) % 11) / 8;
}

bool tree_shows(int request, int row, int key) {
  return row != 1 && (request + 7 * row + key + key / 5 + key * row / 3) % 3 != 0;
}

}  // namespace

TensorView Batch::Array::from(std::int64_t token) const {
  TensorView view = strides;
  view.data = bytes.data() + token * strides.token_stride * attnfuzz::bytes_of(strides.dtype);
  return view;
}

void Batch::Array::set(std::int64_t token, int head, int column, float value) {
  if (fp8) value = fp8_value(*fp8, fp8_code(*fp8, value));
  store(strides.dtype, value, bytes.data() + (from(0).address(token, head, column) - bytes.data()));
}

std::vector<std::byte> Batch::Array::for_device() const {
  if (!fp8) return bytes;
  std::vector<std::byte> codes;
  for (std::size_t i = 0; i < bytes.size(); i += attnfuzz::bytes_of(strides.dtype))
    codes.push_back(static_cast<std::byte>(fp8_code(*fp8, load(strides.dtype, &bytes[i]))));
  return codes;
}

std::size_t Batch::Array::device_element() const { return fp8 ? 1 : attnfuzz::bytes_of(strides.dtype); }

Batch::Array Batch::poisoned(std::int64_t tokens, int heads, int columns, int padding) const {
  const std::int64_t head_stride = columns * scenario_.column_stride + padding;
  const std::int64_t token_stride = heads * head_stride + padding;
  return {poison(tokens * token_stride * attnfuzz::bytes_of(scenario_.dtype)),
          {nullptr, scenario_.dtype, token_stride, head_stride, scenario_.column_stride}};
}

/// A request's values depend on its index and on nothing about the others.
void Batch::fill(Array& array, const std::vector<std::int32_t>& starts, int heads, int columns, int tensor,
                 float mean) const {
  for (std::size_t request = 0; request + 1 < starts.size(); ++request) {
    std::minstd_rand random(3 * request + tensor + 1);
    for (int token = starts[request]; token < starts[request + 1]; ++token) {
      for (int i = 0; i < heads * columns; ++i) {
        array.set(token, i / columns, i % columns, mean + static_cast<float>(random() % 4001) / 1000 - 2);
      }
    }
  }
}

Batch::Batch(const BackEnd& back_end, Scenario scenario)
    : back_end_(back_end), scenario_(std::move(scenario)) {
  const Heads& heads = scenario_.heads;
  arguments = {static_cast<Dtype>(scenario_.dtype),
               static_cast<int>(scenario_.requests.size()),
               heads.q,
               heads.kv,
               heads.qk_size,
               heads.v_size};
  for (const Lengths& lengths : scenario_.requests) {
    q_starts_.push_back(q_starts_.back() + lengths.q);
    k_starts_.push_back(k_starts_.back() + lengths.kv);
    arguments.max_seqlen_q = std::max(arguments.max_seqlen_q, lengths.q + scenario_.spare_tokens);
    arguments.max_seqlen_k = std::max(arguments.max_seqlen_k, lengths.kv + scenario_.spare_keys);
  }
  arguments.total_q = q_starts_.back() + scenario_.spare_tokens;

  q_ = poisoned(arguments.total_q, heads.q, heads.qk_size, scenario_.padding);
  k_ = poisoned(k_starts_.back(), heads.kv, heads.qk_size, 2 * scenario_.padding);
  v_ = poisoned(k_starts_.back(), heads.kv, heads.v_size, 3 * scenario_.padding);
  out_ = poisoned(arguments.total_q, heads.q, heads.v_size, 4 * scenario_.padding);
  q_.fp8 = arguments.q_dtype = scenario_.q_fp8;
  k_.fp8 = v_.fp8 = arguments.kv_dtype = scenario_.kv_fp8;
  fill(q_, q_starts_, heads.q, heads.qk_size, 0, scenario_.qk_mean);
  fill(k_, k_starts_, heads.kv, heads.qk_size, 1, scenario_.qk_mean);
  fill(v_, k_starts_, heads.kv, heads.v_size, 2, 0);
  if (scenario_.broadcast_k) k_.strides.head_stride = 0;
  if (scenario_.v_in_k) v_ = k_;

  device_q_ = {back_end, q_.for_device()};
  device_out_ = {back_end, out_.bytes};
  device_lse_ = {back_end, poison(sizeof(float) * heads.q * (arguments.total_q + 1))};
  device_q_starts_ = {back_end, q_starts_};
  arguments.q = tensor_at<const void>(device_q_.data(), q_.strides);
  arguments.out = tensor_at<void>(device_out_.data(), out_.strides);
  arguments.lse = {reinterpret_cast<float*>(device_lse_.data()), arguments.total_q + 1};
  arguments.cu_seqlens_q = device_q_starts_.data();
  place_keys();
  describe_options();
  if (scenario_.descales) describe_descales();
  if (scenario_.tree) describe_tree();

  arguments.workspace_bytes = back_end.workspace_size(arguments);
  workspace_ = {back_end, poison(arguments.workspace_bytes)};
  arguments.workspace = workspace_.data();
}

/// Within each head, the groups' first columns come first, then their second ones, and so on.
Batch::Array Batch::k_in_groups() const {
  const int group = scenario_.k_column_group;
  const int size = arguments.qk_size;
  Array grouped = k_;
  for (int token = 0; token < k_starts_.back(); ++token) {
    for (int i = 0; i < arguments.kv_heads * size; ++i) {
      const int column = i % size;
      grouped.set(token, i / size, column / group + column % group * (size / group),
                  k_.from(token).at(0, i / size, column));
    }
  }
  grouped.strides.column_stride *= size / group;
  return grouped;
}

void Batch::place_keys() {
  const Array k = scenario_.k_column_group == 0 ? k_ : k_in_groups();
  arguments.k_column_group = scenario_.k_column_group;
  arguments.k_group_stride = scenario_.column_stride;
  const int page_size = scenario_.page_size;
  if (page_size == 0) {
    device_k_ = {back_end_, k.for_device()};
    device_v_ = {back_end_, v_.for_device()};
    device_k_starts_ = {back_end_, k_starts_};
    arguments.cu_seqlens_k = device_k_starts_.data();
  } else {
    const int width = (arguments.max_seqlen_k + page_size - 1) / page_size;
    std::vector<std::int32_t> kv_lens;
    std::vector<std::int32_t> table(scenario_.requests.size() * width);
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), std::minstd_rand(scenario_.page_order + 1));
    const auto paged = [&](const Array& packed) {
      const std::size_t line = packed.strides.token_stride * packed.device_element();
      const std::vector<std::byte> lines = packed.for_device();
      std::vector<std::byte> pool = poison(table.size() * page_size * line);
      for (int request = 0; request < arguments.batch; ++request) {
        for (int key = 0; key < scenario_.requests[request].kv; ++key) {
          const int slot = table[request * width + key / page_size] * page_size + key % page_size;
          std::memcpy(&pool[slot * line], &lines[(k_starts_[request] + key) * line], line);
        }
      }
      return pool;
    };
    device_k_ = {back_end_, paged(k)};
    device_v_ = {back_end_, paged(v_)};
    for (std::int32_t& page : table) page += scenario_.first_page;
    for (int request = 0; request < arguments.batch; ++request) {
      kv_lens.push_back(scenario_.requests[request].kv);
      for (int i = (kv_lens.back() + page_size - 1) / page_size; i < width; ++i)
        table[request * width + i] = INT32_MAX;
    }
    device_table_ = {back_end_, table};
    device_kv_lens_ = {back_end_, kv_lens};
    arguments.block_table = {device_table_.data(), width, 1, page_size};
    arguments.seqused_k = device_kv_lens_.data();
  }
  arguments.k = tensor_at<const void>(device_k_.data(), k.strides, page_size);
  arguments.v =
      scenario_.v_in_k ? arguments.k : tensor_at<const void>(device_v_.data(), v_.strides, page_size);
  for (Input* pool : {&arguments.k, &arguments.v}) {
    const std::int64_t skipped =
        scenario_.first_page * pool->page_stride * static_cast<std::int64_t>(k.device_element());
    pool->data = static_cast<const std::byte*>(pool->data) - skipped;
  }
}

void copy_options(const Scenario& scenario, Arguments& arguments) {
  const Options& options = scenario.options;
  arguments.softmax_scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(arguments.qk_size)));
  arguments.causal = options.causal;
  arguments.top_left = options.alignment == Alignment::top_left;
  arguments.window_left = options.window_left;
  arguments.window_right = options.window_right;
  arguments.softcap = options.softcap;
  arguments.temperature_len = options.temperature_len;
  arguments.chunk = scenario.chunk;
}

void Batch::describe_options() {
  copy_options(scenario_, arguments);
  arguments.num_splits = scenario_.num_splits;
  arguments.batch_invariant = scenario_.batch_invariant;
  for (int i = 0; scenario_.alibi && i < arguments.batch * arguments.q_heads; ++i)
    slopes_.push_back(0.02F * static_cast<float>(i % 11 - 2));
  device_slopes_ = {back_end_, slopes_};
  device_sinks_ = {back_end_, scenario_.options.sinks};
  arguments.alibi_slopes = {device_slopes_.data(), arguments.q_heads};
  arguments.sinks = device_sinks_.data();
}

void Batch::describe_descales() {
  const int heads = arguments.kv_heads;
  const int count = arguments.batch * heads * 3;
  std::vector<float> descales(count);
  for (int i = 0; i < count; ++i) descales[i] = descale_of(i % 3, i / 3 / heads, i / 3 % heads);
  device_descales_ = {back_end_, descales};
  const float* data = device_descales_.data();
  for (Descale* descale : {&arguments.q_descale, &arguments.k_descale, &arguments.v_descale})
    *descale = {data++, std::int64_t{3} * heads, 3};
}

/// By key and then row. It ends with the last entry that may be read.
void Batch::describe_tree() {
  const std::int64_t rows = arguments.max_seqlen_q;
  const std::int64_t each = rows * arguments.max_seqlen_k;
  std::vector<std::uint8_t> mask;
  for (int request = 0; request < arguments.batch; ++request) {
    for (int key = 0; key < scenario_.requests[request].kv; ++key) {
      for (int row = 0; row < scenario_.requests[request].q; ++row) {
        mask.resize(request * each + key * rows + row);
        mask.push_back(tree_shows(request, row, key) ? 1 << key % 8 : 0);
      }
    }
  }
  device_tree_ = {back_end_, mask};
  arguments.tree_mask = {device_tree_.data(), each, 1, rows};
}

/// K or V for the oracle: in fp32, times the descales of `tensors`.
Batch::Array Batch::descaled(const Array& array, int columns, std::initializer_list<int> tensors) const {
  if (!scenario_.descales) return array;
  const std::int64_t line = std::int64_t{arguments.kv_heads} * columns;
  Array result{poison(k_starts_.back() * line * sizeof(float)),
               {nullptr, attnfuzz::Dtype::fp32, line, columns}};
  for (int request = 0; request < arguments.batch; ++request) {
    for (int token = k_starts_[request]; token < k_starts_[request + 1]; ++token) {
      for (int i = 0; i < line; ++i) {
        float value = array.from(token).at(0, i / columns, i % columns);
        for (const int tensor : tensors) value *= descale_of(tensor, request, i / columns);
        result.set(token, i / columns, i % columns, value);
      }
    }
  }
  return result;
}

/// Chunks and the tree for the oracle: [row, key], or nothing without either.
std::vector<float> Batch::dense_mask(int request) const {
  if (scenario_.chunk == 0 && !scenario_.tree) return {};
  const auto chunk_of = [&](double place) {
    return scenario_.chunk == 0 ? 0 : std::floor(place / scenario_.chunk);
  };
  const auto [q_len, kv_len] = scenario_.requests[request];
  std::vector<float> mask;
  for (int row = 0; row < q_len; ++row) {
    const int position = arguments.top_left ? row : kv_len - q_len + row;
    for (int key = 0; key < kv_len; ++key) {
      const bool seen =
          chunk_of(key) == chunk_of(position) && (!scenario_.tree || tree_shows(request, row, key));
      mask.push_back(seen ? 0 : -INFINITY);
    }
  }
  return mask;
}

void Batch::shorten_keys(const std::vector<int>& kv_lens) {
  for (std::size_t i = 0; i < kv_lens.size(); ++i) scenario_.requests[i].kv = kv_lens[i];
  device_kv_lens_.write(kv_lens);
}

Batch::Array Batch::read_out() const { return {device_out_.read(), out_.strides}; }

Batch::Array Batch::read_lse() const {
  return {device_lse_.read(), {nullptr, attnfuzz::Dtype::fp32, 1, arguments.lse.head_stride}};
}

::testing::AssertionResult Batch::is_right() const {
  const Array out = read_out();
  const Array lse = read_lse();
  const std::size_t heads = arguments.q_heads;
  const Array k = descaled(k_, arguments.qk_size, {0, 1});
  const Array v = descaled(v_, arguments.v_size, {2});
  Options options = scenario_.options;
  options.causal = options.causal && !scenario_.tree;
  std::vector<std::vector<float>> masks(arguments.batch);
  std::vector<oracle::RequestInputs> inputs;
  std::vector<oracle::RequestOutputs> outputs;
  std::vector<oracle::RowRange> rows;
  for (int i = 0; i < arguments.batch; ++i) {
    const auto [q_len, kv_len] = scenario_.requests[i];
    const auto slopes =
        slopes_.empty() ? std::span<const float>() : std::span(slopes_).subspan(i * heads, heads);
    masks[i] = dense_mask(i);
    const TensorView bias{reinterpret_cast<const std::byte*>(masks[i].data()), attnfuzz::Dtype::fp32, kv_len};
    inputs.push_back(
        {q_len, kv_len, q_.from(q_starts_[i]), k.from(k_starts_[i]), v.from(k_starts_[i]), slopes, bias});
    outputs.push_back({out.from(q_starts_[i]), lse.from(q_starts_[i])});
    if (q_len > 0) rows.push_back({i, 0, q_len});
  }
  const Verdict verdict =
      oracle::judge({{scenario_.heads, options, {}, {}, scenario_.dtype}, inputs, rows}, outputs);
  if (const auto& wrong = verdict.mismatch) {
    return ::testing::AssertionFailure()
           << verdict.tally.wrong << " wrong, first the " << name_of(wrong->output) << " of request "
           << wrong->request << ", row " << wrong->row << ", head " << wrong->head << ", column "
           << wrong->column << ": " << wrong->got << " for " << wrong->exact << " +/- " << wrong->bound;
  }
  if (!rows.empty() && verdict.tally.judged == 0)
    return ::testing::AssertionFailure() << "nothing was judged";
  if (written_elements(out.bytes, attnfuzz::bytes_of(scenario_.dtype)) !=
          q_starts_.back() * heads * arguments.v_size ||
      written_elements(lse.bytes, sizeof(float)) != q_starts_.back() * heads) {
    return ::testing::AssertionFailure() << "a gap in the output or the log-sum-exp was written";
  }
  return ::testing::AssertionSuccess();
}

std::vector<std::uint32_t> Batch::bits_of(int request) const {
  std::vector<std::uint32_t> bits;
  const auto append = [&](const Array& array, int columns) {
    for (int token = q_starts_[request]; token < q_starts_[request + 1]; ++token) {
      for (int i = 0; i < arguments.q_heads * columns; ++i) {
        bits.push_back(std::bit_cast<std::uint32_t>(array.from(token).at(0, i / columns, i % columns)));
      }
    }
  };
  append(read_out(), arguments.v_size);
  append(read_lse(), 1);
  return bits;
}

}  // namespace attnfuzz::kernels::testing
