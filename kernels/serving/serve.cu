// The serving kernel: scalar fp32 attention over the keys that a row's list names, from any cache.
//
// A block takes one query row in up to 8 heads of one KV head, which share a list. It goes through that list
// 32 keys at a time, with one thread per key for the scores, one per head for the softmax, and one per column
// for V.
#include "../hopper/hopper.hpp"
#include "lists.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kHeads = 8;
constexpr int kThreads = 32;
constexpr int kKeys = kThreads;

using Column = float[kHeads];

/// The arrays of Q and of the output follow this struct.
struct alignas(sizeof(Column)) Shared {
  float weights[kKeys][kHeads];  ///< Scores, until the softmax.
  Slot slots[kKeys];
  float maximum[kHeads];
  float sum[kHeads];
  float rescale[kHeads];
};

SIMT_DEVICE void load_queries(const ListedCall& call, const Work& work, Column* q, Column* out) {
  const Arguments& args = call.attention;
  const QueryRow& query = work.query;
  const bool advances = args.causal || args.window_left >= 0 || args.window_right >= 0 || args.chunk > 0;
  const int64_t position =
      int64_t{left_pad_of(call, query.request)} + query.kv_len - query.q_len + (advances ? query.row : 0);
  for (int head = 0; head < kHeads; ++head) {
    const int64_t offset = offset_of(args.q, query, work.first_head + head);
    for (int column = simt::thread_index(); column < args.qk_size; column += kThreads)
      q[column][head] =
          head < work.heads ? load_rotated(call, call.q_dtype, args.q, offset, column, position) : 0;
    for (int column = simt::thread_index(); column < args.v_size; column += kThreads) out[column][head] = 0;
  }
}

SIMT_DEVICE void score_key(const ListedCall& call, const Work& work, const Slot& slot, const Column* q,
                           Column& scores) {
  Column dots = {};
  const auto add = [&](int column, float k) {
    SIMT_UNROLL
    for (int head = 0; head < kHeads; ++head) dots[head] += q[column][head] * k;
  };
  if (call.scaling.is_on) {
    const ScaledRow row(call, call.k, slot, work.kv_head);
    for (int block = 0; block < row.blocks(); ++block) {
      const float scale = row.scale(block);
      for (int i = 0; i < call.k.block; ++i) add(block * call.k.block + i, row.code(block, i) * scale);
    }
    for (int column = call.k.coded; column < call.k.columns; ++column) add(column, row.value(column));
  } else {
    const Input& k = call.k.data;
    const int64_t offset = offset_of(k, slot, work.kv_head);
    for (int column = 0; column < call.k.columns; ++column)
      add(column, load_input(call.kv_dtype, k.data, offset + column * k.column_stride));
  }
  // The masks have been applied, so any visible key stands for this one.
  score_keys(call.scoring, work.tanh_gain, work.scoring, dots, [&](int) { return work.scoring.keys.begin; });
  for (int head = 0; head < kHeads; ++head) scores[head] = dots[head];
}

SIMT_DEVICE void softmax_head(int head, int keys, Shared& shared) {
  float maximum = shared.maximum[head];
  for (int key = 0; key < keys; ++key) maximum = greater(maximum, shared.weights[key][head]);
  const float shift = shift_for(maximum);
  float sum = 0;
  for (int key = 0; key < keys; ++key)
    sum += shared.weights[key][head] = exp2f(shared.weights[key][head] - shift);
  shared.rescale[head] = exp2f(shared.maximum[head] - shift);
  shared.sum[head] = shared.sum[head] * shared.rescale[head] + sum;
  shared.maximum[head] = maximum;
}

SIMT_DEVICE void accumulate(const ListedCall& call, const Work& work, int keys, const Shared& shared,
                            Column* out) {
  const auto each_column = [&](const auto& visit) {
    for (int column = simt::thread_index(); column < call.attention.v_size; column += kThreads) visit(column);
  };
  each_column([&](int column) {
    for (int head = 0; head < kHeads; ++head) out[column][head] *= shared.rescale[head];
  });
  for (int key = 0; key < keys; ++key) {
    const Slot& slot = shared.slots[key];
    if (slot.outer < 0) continue;
    const auto add = [&](int column, float v) {
      SIMT_UNROLL
      for (int head = 0; head < kHeads; ++head) out[column][head] += shared.weights[key][head] * v;
    };
    if (call.scaling.is_on) {
      const ScaledRow row(call, call.v, slot, work.kv_head);
      each_column([&](int column) { add(column, row.value(column)); });
    } else {
      const Input& v = call.v.data;
      const int64_t offset = offset_of(v, slot, work.kv_head);
      each_column([&](int column) {
        add(column, load_input(call.kv_dtype, v.data, offset + column * v.column_stride));
      });
    }
  }
}

SIMT_DEVICE void store_head(const ListedCall& call, const Work& work, int index, const Shared& shared,
                            const Column* out) {
  const Arguments& args = call.attention;
  const int head = work.first_head + index;
  const Mass keys = mass_of(shared.maximum[index], shared.sum[index]);
  const Normalizer normalizer = normalize(keys, sink_of(args.sinks, head));
  const float factor = normalizer.factor * factor_of(args.v_descale, work.query.request, work.kv_head);
  for (int column = simt::thread_index(); column < args.v_size; column += kThreads)
    store(args.dtype, args.out.data, offset_of(args.out, work.query, head) + column * args.out.column_stride,
          out[column][index] * factor);
  if (simt::thread_index() == 0) store_statistics(call, work.query, head, keys, normalizer, keys.top);
}

SIMT_KERNEL(kThreads, 1)
void serve_kernel(SIMT_CONSTANT(ListedCall) call, int64_t first_block) {
  const Arguments& args = call.attention;
  const int64_t block = first_block + simt::block_index().x;
  if (!has_work(call, block)) return;
  const Work work = work_of(call, block);
  Shared& shared = *simt::shared_memory<Shared>();
  auto* q = reinterpret_cast<Column*>(&shared + 1);
  Column* out = q + args.qk_size;
  const int thread = simt::thread_index();

  load_queries(call, work, q, out);
  if (thread < kHeads) {
    shared.maximum[thread] = -kInfinity;
    shared.sum[thread] = 0;
  }
  simt::sync_block();
  for (int64_t first = 0; first < work.candidates; first += kKeys) {
    const auto keys = static_cast<int>(lesser<int64_t>(kKeys, work.candidates - first));
    const Slot slot = shared.slots[thread] =
        thread < keys ? candidate_slot(call, work, first + thread) : kNoSlot;
    for (float& score : shared.weights[thread]) score = -kInfinity;
    if (slot.outer >= 0) score_key(call, work, slot, q, shared.weights[thread]);
    simt::sync_block();
    if (thread < kHeads) softmax_head(thread, keys, shared);
    simt::sync_block();
    accumulate(call, work, keys, shared, out);
    simt::sync_block();
  }
  for (int head = 0; head < work.heads; ++head) store_head(call, work, head, shared, out);
}

Cache cache_of(const ServingArguments& arguments, bool is_v) {
  const Arguments& args = arguments.attention;
  const Scaling& scaling = arguments.scaling;
  const int columns = is_v && !(scaling.is_on && scaling.is_v_in_k) ? args.v_size : args.qk_size;
  const int coded = columns - scaling.wide_columns;
  return {is_v ? args.v : args.k,
          is_v ? scaling.v_scales : scaling.k_scales,
          is_v ? args.v_descale : args.k_descale,
          columns,
          coded,
          scaling.block > 0 ? scaling.block : coded,
          is_v && scaling.place == Scaling::Place::interleaved};
}

/// Returns the reason to refuse the call, or null.
const char* refusal_of(const ListedCall& call) {
  const Arguments& args = call.attention;
  const KeyLists& lists = call.lists;
  if (args.alibi_slopes.data != nullptr || args.temperature_len > 0 || args.tree_mask.data != nullptr ||
      args.k_column_group != 0)
    return "ALiBi, the temperature, tree masks and grouped columns are not supported";
  if (args.qk_size < 1 || args.qk_size > 576 || args.v_size < 1 || args.v_size > 512)
    return "qk_size must be from 1 to 576, and v_size from 1 to 512";
  if (lists.indices != nullptr && (lists.width < 1 || lists.block_rows < 1 || lists.block_keys < 1))
    return "the width of the lists and the sides of their blocks must be positive";
  const bool has_slots = lists.indices != nullptr && lists.block_rows == 1 && lists.block_keys == 1 &&
                         args.block_table.page_size > 0;
  if (has_slots && (args.causal || args.window_left >= 0 || args.window_right >= 0 || args.chunk > 0))
    return "a list of slots cannot have a causal mask, a window or chunks";
  for (const Cache& cache : {call.k, call.v}) {
    if (call.scaling.is_on && (cache.coded < 1 || cache.coded % cache.block != 0 ||
                               (is_nibble(call.scaling.code) && cache.block % 2 != 0)))
      return "the scaled format's block must divide the head size";
  }
  if (call.rotary.cos != nullptr &&
      (call.k_new.data == nullptr || call.scaling.is_on || is_fp8(call.kv_dtype) ||
       call.rotary.size % 2 != 0 || call.rotary.size > args.qk_size))
    return "rotary needs new keys, a cache of the call's type, and an even size within the head";
  return nullptr;
}

}  // namespace
}  // namespace detail

Status serve(const ServingArguments& arguments) {
  using namespace detail;
  const Arguments& args = arguments.attention;
  if (args.kv_heads < 1 || args.q_heads < 1 || args.q_heads % args.kv_heads != 0)
    return {Status::Code::refused, "q_heads must be a positive multiple of kv_heads"};
  const int group = args.q_heads / args.kv_heads;
  const ListedCall call{
      {arguments, q_dtype_of(args), kv_dtype_of(args), cache_of(arguments, false), cache_of(arguments, true)},
      scoring_of(args),
      group,
      kHeads};
  if (const char* reason = refusal_of(call)) return {Status::Code::refused, reason};
  if (args.batch == 0 || args.total_q == 0) return {};
  if (Status status = call.k_new.data != nullptr ? append(call) : Status{}; !status.ok()) return status;
  if (std::optional<Status> status = hopper::serve_latent(call)) return *status;
  const Blocks blocks{blocks_of(call), kThreads,
                      sizeof(Shared) + (args.qk_size + args.v_size) * sizeof(Column)};
  return launch_blocks(serve_kernel, blocks, args.stream, call);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
