// One warp takes one head of one query row, and goes through its keys 32 at a time with an online softmax.
#include <cmath>

#include "kernel.hpp"

namespace mine {
namespace {

// The tests build a second, wrong subject, in which a causal row also sees the key after its own.
#ifdef MINE_PLANT_FAULT
constexpr int kKeysAhead = 1;
#else
constexpr int kKeysAhead = 0;
#endif

constexpr int kTile = simt::kWarpSize;
constexpr int kColumnsPerLane = kHeadSize / simt::kWarpSize;

struct Keys {
  int first;
  int end;
};

/// The softmax so far, and this lane's columns of the weighted sum of V.
struct Running {
  float max = -INFINITY;
  float total = 0;
  float sums[kColumnsPerLane] = {};
};

SIMT_DEVICE simt::BFloat16* row_of(const Tensor& tensor, int token, int head) {
  return tensor.data + token * tensor.token_stride + head * tensor.head_stride;
}

SIMT_DEVICE Keys keys_seen_by(const Arguments& args, int token) {
  int request = 0;
  for (int past = args.batch; past - request > 1;) {
    const int middle = (request + past) / 2;
    (args.q_starts[middle] <= token ? request : past) = middle;
  }
  const int later_rows = args.q_starts[request + 1] - 1 - token;
  const int hidden = args.causal && later_rows > kKeysAhead ? later_rows - kKeysAhead : 0;
  return {args.k_starts[request], args.k_starts[request + 1] - hidden};
}

SIMT_DEVICE float dot(const simt::BFloat16* q, const simt::BFloat16* k) {
  float sum = 0;
  for (int column = 0; column < kHeadSize; ++column)
    sum += simt::to_float(q[column]) * simt::to_float(k[column]);
  return sum;
}

SIMT_DEVICE void accumulate(Running& running, const float* scores, const Tensor& v, Keys tile, int kv_head) {
  float max = running.max;
  for (int i = 0; i < tile.end - tile.first; ++i) max = simt::larger(max, scores[i]);
  const float fade = expf(running.max - max);
  running.max = max;
  running.total *= fade;
  for (float& sum : running.sums) sum *= fade;

  for (int key = tile.first; key < tile.end; ++key) {
    const float weight = expf(scores[key - tile.first] - max);
    const simt::BFloat16* values = row_of(v, key, kv_head);
    running.total += weight;
    for (int i = 0; i < kColumnsPerLane; ++i)
      running.sums[i] += weight * simt::to_float(values[i * simt::kWarpSize + simt::thread_index()]);
  }
}

SIMT_KERNEL(simt::kWarpSize, 1) void attend_row(SIMT_CONSTANT(Arguments) args) {
  const int lane = simt::thread_index();
  const auto token = static_cast<int>(simt::block_index().x / args.q_heads);
  const auto head = static_cast<int>(simt::block_index().x % args.q_heads);
  const int kv_head = head / (args.q_heads / args.kv_heads);
  const Keys keys = keys_seen_by(args, token);
  auto* scores = simt::shared_memory<float>();

  Running running;
  for (int first = keys.first; first < keys.end; first += kTile) {
    const Keys tile{first, keys.end - first < kTile ? keys.end : first + kTile};
    if (first + lane < tile.end)
      scores[lane] = args.scale * dot(row_of(args.q, token, head), row_of(args.k, first + lane, kv_head));
    simt::sync_block();
    accumulate(running, scores, args.v, tile, kv_head);
    simt::sync_block();
  }

  simt::BFloat16* out = row_of(args.out, token, head);
  for (int i = 0; i < kColumnsPerLane; ++i) {
    const float value = keys.end > keys.first ? running.sums[i] / running.total : 0;
    out[i * simt::kWarpSize + lane] = simt::from_float<simt::BFloat16>(value);
  }
}

}  // namespace

simt::LaunchResult attend(const Arguments& args, void* stream) {
  if (args.total_q == 0) return {};
  const simt::Launch shape{.grid = {std::int64_t{args.total_q} * args.q_heads},
                           .threads = simt::kWarpSize,
                           .shared_bytes = kTile * sizeof(float),
                           .stream = stream};
  return simt::launch(attend_row, shape, args);
}

}  // namespace mine
