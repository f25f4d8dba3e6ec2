#include "oracle/backward/staging.hpp"

#include <numbers>
#include <numeric>

#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/cpu/row_rule.hpp"

namespace attnfuzz::oracle::backward {
namespace {

/// Hands out consecutive arrays. With a null base it only counts their bytes.
class Cursor {
 public:
  explicit Cursor(std::byte* base) : base_(base) {}

  template <class T>
  void take(T*& array, std::int64_t count) {
    constexpr std::size_t kAlignment = 64;
    array = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
  }
  void take(MatrixPair& pair, std::int64_t lines, std::int64_t stride) {
    pair.stride = stride;
    take(pair.values, lines * stride);
    take(pair.sizes, lines * stride);
  }
  std::size_t used() const { return used_; }

 private:
  std::byte* base_;
  std::size_t used_ = 0;
};

double length_of(std::span<const float> vector) {
  return std::sqrt(
      std::transform_reduce(vector.begin(), vector.end(), 0.0, std::plus{}, [](double x) { return x * x; }));
}

}  // namespace

StagedHead::Sizes StagedHead::place(Head& head, std::byte* base, std::byte* scratch) const {
  const std::int64_t qk_size = whole_panels(head.setting.qk_size);
  const std::int64_t v_size = whole_panels(head.v_size);
  const std::int64_t keys = whole_panels(head.keys);
  Cursor kept(base);
  kept.take(head.plans, head.rows);
  kept.take(head.k_magnitudes, keys);
  kept.take(head.v_magnitudes, keys);
  kept.take(head.q, head.rows * qk_size);
  kept.take(head.dout, head.rows * v_size);
  kept.take(head.k, keys * qk_size);
  kept.take(head.v, keys * v_size);
  kept.take(head.k_transposed, keys * head.setting.qk_size);
  kept.take(head.v_transposed, keys * head.v_size);
  if (has_bias_) kept.take(head.bias, head.rows * head.keys);
  const std::size_t inputs = kept.used();

  kept.take(head.results, head.rows);
  kept.take(head.out, head.rows, v_size);
  kept.take(head.dq, head.rows, qk_size);
  kept.take(head.dk, keys, qk_size);
  kept.take(head.dv, keys, v_size);
  if (with_dbias_) kept.take(head.dbias, head.rows, head.keys);

  Cursor spare(scratch);
  spare.take(head.wide_q, block_rows_, qk_size);
  spare.take(head.wide_dout, block_rows_, v_size);
  // A stride that is a power of two would put all lines in the same sets of the cache.
  for (MatrixPair* pair : {&head.scores, &head.dp, &head.weights})
    spare.take(*pair, block_rows_, keys + kPanel);
  if (head.setting.cap > 0) spare.take(head.slopes, block_rows_, keys + kPanel);
  for (MatrixPair* pair : {&head.for_dk, &head.for_dv}) spare.take(*pair, keys, block_rows_);
  return {inputs, kept.used(), spare.used()};
}

Head StagedHead::placed_at(std::byte* base, std::byte* scratch) const {
  Head head = head_;
  place(head, base, scratch);
  return head;
}

void StagedHead::load(const Problem& problem, std::int64_t request, int kv_head, Sums sums,
                      std::int64_t block_scores, std::int64_t most_rows) {
  const Semantics& semantics = problem.semantics;
  const RequestInputs& inputs = problem.requests[request];
  head_ = {.setting = setting_of(semantics, inputs),
           .scale = scale_of(semantics),
           .v_size = semantics.heads.v_size,
           .group = semantics.heads.group(),
           .rows = inputs.q_len * semantics.heads.group(),
           .keys = inputs.kv_len,
           .sums = sums,
           .ignores_cap = problem.mistake.ignores_cap,
           .has_tame_inputs = true};
  has_bias_ = inputs.bias.data != nullptr;
  with_dbias_ = problem.dmask.has_value();
  block_rows_ = std::min(std::clamp<std::int64_t>(block_scores / (head_.keys + 1), 6, most_rows), head_.rows);
  const Sizes sizes = place(head_, nullptr, nullptr);
  input_bytes_ = sizes.inputs;
  scratch_bytes_ = sizes.scratch;
  memory_.assign(sizes.with_results, std::byte{0});
  place(head_, memory_.data(), nullptr);
  load_rows(problem, request, kv_head);
  load_keys(inputs, kv_head);

  blocks_.clear();
  for (std::int64_t first = 0; first < head_.rows; first += block_rows_) {
    const std::int64_t rows = std::min(block_rows_, head_.rows - first);
    KeyRange keys;
    for (const RowPlan& row : std::span(head_.plans + first, rows))
      keys = hull(keys, hull(row.keys, row.recomputed));
    const std::int64_t first_key = keys.begin / kPanel * kPanel;
    blocks_.push_back({first, rows, first_key, keys.empty() ? 0 : whole_panels(keys.end - first_key)});
  }
}

void StagedHead::load_rows(const Problem& problem, std::int64_t request, int kv_head) {
  const Semantics& semantics = problem.semantics;
  const RequestInputs& inputs = problem.requests[request];
  const Upstream& upstream = problem.upstream[request];
  const double lse_unit = semantics.conventions.lse_base == LseBase::two ? std::numbers::log2e : 1;
  for (std::int64_t r = 0; r < head_.rows; ++r) {
    const RowId id{request, r / head_.group, kv_head * head_.group + static_cast<int>(r % head_.group)};
    const RowRule rule = rule_of(semantics, inputs, id);
    const std::span q(head_.q + r * head_.dq.stride, head_.setting.qk_size);
    const std::span dout(head_.dout + r * head_.out.stride, head_.v_size);
    read_vector(inputs.q, id.row, id.head, q);
    read_vector(upstream.dout, id.row, id.head, dout);
    if (has_bias_)
      read_vector(inputs.bias, id.row, id.head, std::span(head_.bias + r * head_.keys, head_.keys));
    const RowPlan& row = head_.plans[r] = {
        .keys = rule.keys,
        .recomputed = problem.mistake.mask ? visible(*problem.mistake.mask, inputs, id.row) : rule.keys,
        .position = rule.alibi_position,
        .temperature = rule.temperature,
        .slope = rule.slope,
        .sink = rule.sink,
        .dlse = upstream.dlse.data != nullptr ? upstream.dlse.at(id.row, id.head, 0) * lse_unit : 0,
        .q = magnitudes_of(q, inputs.q.dtype),
        .dout = magnitudes_of(dout, upstream.dout.dtype),
        .dout_length = length_of(dout)};
    head_.summed_rows += row.dout.nonzero > 0 || row.dlse != 0 ? 1 : 0;
    head_.has_tame_inputs = head_.has_tame_inputs && is_tame(q) && is_tame(dout);
  }
}

void StagedHead::load_keys(const RequestInputs& inputs, int kv_head) {
  const auto load_one = [&](const TensorView& tensor, int size, float* rows, float* panels,
                            Magnitudes* magnitudes) {
    for (std::int64_t j = 0; j < head_.keys; ++j) {
      const std::span vector(rows + j * whole_panels(size), size);
      read_vector(tensor, j, kv_head, vector);
      magnitudes[j] = magnitudes_of(vector, tensor.dtype);
      // The rows that see such a key are unbounded through its magnitudes. It must not spoil the others.
      if (magnitudes[j].largest == kInfinity) std::ranges::fill(vector, 0);
      head_.has_tame_inputs = head_.has_tame_inputs && is_tame(vector);
      float* lane = panels + j / kPanel * kPanel * size + j % kPanel;
      for (int c = 0; c < size; ++c) lane[c * kPanel] = vector[c];
    }
  };
  load_one(inputs.k, head_.setting.qk_size, head_.k, head_.k_transposed, head_.k_magnitudes);
  load_one(inputs.v, head_.v_size, head_.v, head_.v_transposed, head_.v_magnitudes);
  for (std::int64_t j = 0; j < head_.keys; ++j)
    head_.longest_v =
        std::max(head_.longest_v, length_of(std::span(head_.v + j * head_.dv.stride, head_.v_size)));
}

}  // namespace attnfuzz::oracle::backward
