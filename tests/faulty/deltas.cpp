// Subjects of the delta rule with a pool of states: a right one, and one for each way to misuse the pool.
#include <attnfuzz/subject.h>

#include <array>
#include <span>
#include <utility>

#include "tests/faulty/delta_models.hpp"

namespace attnfuzz::faulty {
namespace {

enum class PoolUse {
  right,
  stale_slot,
  accepted_ignored,
  state_not_updated,
  writes_other_slot,
  writes_padding
};
constexpr std::array kPoolUses{
    "right", "stale_slot", "accepted_ignored", "state_not_updated", "writes_other_slot", "writes_padding"};

constexpr int kSize = 8;
constexpr const char* kPoolContract =
    R"({"features": ["delta", "pooled_prefill", "drafts", "has_initial_state"],
    "always": ["state_pool", "packed"], "without": ["far_offsets", "strides"], "algorithm": "recurrent",
    "dtypes": ["fp32"], "head_dims": [8], "max_heads": 2, "max_batch": 4, "max_len": 20})";

float* floats_at(const AttnfuzzTensor& tensor, std::int64_t first, std::int64_t second, std::int64_t third) {
  return static_cast<float*>(tensor.data) + first * tensor.strides[0] + second * tensor.strides[1] +
         third * tensor.strides[2];
}

std::span<const std::int32_t> integers_of(const AttnfuzzTensor& tensor) {
  return {static_cast<const std::int32_t*>(tensor.data),
          static_cast<std::size_t>(tensor.shape[0] * (tensor.ndim == 2 ? tensor.shape[1] : 1))};
}

FloatRow row_at(const AttnfuzzTensor& tensor, std::int64_t first, std::int64_t second, std::int64_t third) {
  const float* row = floats_at(tensor, first, second, third);
  return {row, row + kSize};
}

void run_head(PoolUse use, const AttnfuzzDelta& call, std::int64_t sequence, std::int64_t head) {
  const bool has_drafts = call.state_indices.ndim == 2;
  const auto slots =
      integers_of(call.state_indices).subspan(sequence * (has_drafts ? call.state_indices.shape[1] : 1));
  const int column =
      has_drafts && use != PoolUse::accepted_ignored ? integers_of(call.num_accepted)[sequence] - 1 : 0;
  const auto* has_state = static_cast<const std::uint8_t*>(call.has_initial_state.data);
  const bool is_new = has_state != nullptr && has_state[sequence] == 0 && use != PoolUse::stale_slot;
  FloatRows state(kSize, FloatRow(kSize));
  for (int i = 0; i < kSize && !is_new; ++i) state[i] = row_at(call.initial_state, slots[column], head, i);

  const std::int64_t qk_head = head * call.q.shape[2] / call.v.shape[2];
  const std::span starts = integers_of(call.cu_seqlens);
  for (int t = starts[sequence]; t < starts[sequence + 1]; ++t) {
    const DeltaToken token{row_at(call.q, 0, t, qk_head), row_at(call.k, 0, t, qk_head),
                           row_at(call.v, 0, t, head), FloatRow(kSize, *floats_at(call.g, 0, t, head)),
                           *floats_at(call.beta, 0, t, head)};
    std::ranges::copy(recurrent_step(token, call.scale, state), floats_at(call.out, 0, t, head));
    const int slot = slots[has_drafts ? t - starts[sequence] : 0];
    for (int i = 0; i < kSize && use != PoolUse::state_not_updated; ++i)
      std::ranges::copy(state[i], floats_at(call.final_state, slot, head, i));
  }
}

AttnfuzzStatus run_pooled(PoolUse use, const AttnfuzzDelta& call) {
  const AttnfuzzTensor& pool = call.final_state;
  for (std::int64_t sequence = 0; sequence + 1 < call.cu_seqlens.shape[0]; ++sequence) {
    for (std::int64_t head = 0; head < pool.shape[1]; ++head) run_head(use, call, sequence, head);
  }
  if (use == PoolUse::writes_other_slot && std::ranges::count(integers_of(call.state_indices), 0) == 0)
    *floats_at(pool, 0, 0, 0) = 0;
  if (use == PoolUse::writes_padding && pool.shape[0] > 1 &&
      pool.strides[0] > pool.shape[1] * pool.strides[1])
    *floats_at(pool, 0, pool.shape[1], 0) = 0;
  return ATTNFUZZ_OK;
}

template <std::size_t... kIndices>
constexpr auto entries(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{AttnfuzzSubject{.abi_major = ATTNFUZZ_ABI_MAJOR,
                                    .abi_minor = ATTNFUZZ_ABI_MINOR,
                                    .name = kPoolUses[kIndices],
                                    .device = ATTNFUZZ_CPU,
                                    .contract = kPoolContract,
                                    .delta = [](const AttnfuzzDelta* call, AttnfuzzReason*) {
                                      return run_pooled(static_cast<PoolUse>(kIndices), *call);
                                    }}...};
}

}  // namespace
}  // namespace attnfuzz::faulty

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::faulty;
  static const auto subjects = entries(std::make_index_sequence<kPoolUses.size()>());
  return index < subjects.size() ? &subjects[index] : nullptr;
}
