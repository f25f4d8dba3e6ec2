// The warps that load Q, K and V.
#pragma once

#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent {

/// Assigns each lane of a warp a 16-byte piece of a line, which is one vector of Q, K or V.
template <class S>
struct LinePieces {
  static constexpr int kPerLine = S::kColumns / 8;
  static constexpr int kLinesAtOnce = kWarpSize / kPerLine;

  SIMT_DEVICE explicit LinePieces(unsigned lane) : line(lane / kPerLine), column(lane % kPerLine * 8) {}

  int line;
  int column;
};

/// With short prompts this sets the kernel's pace. So a lane takes consecutive rows, which often share a
/// token.
template <class S>
SIMT_DEVICE void describe_rows(const Call& call, const Work& work, Row* rows, int64_t* q_offsets, int lane) {
  constexpr int kEach = S::kRows / kWarpSize;
  const Arguments& args = call.args;
  const int last_head = (work.tile.kv_head + 1) * call.group - 1;
  Row row{.head = last_head};
  simt::sync_warp();
#pragma unroll 1
  for (int i = lane * kEach; i < (lane + 1) * kEach; ++i) {
    if (row.head == last_head || call.scoring.biased) {
      // Padding repeats the last row's mask, which keeps its warp on the softmax's quick path.
      row = row_of(call, work.tile, lesser(i, work.tile.rows - 1));
      row.scoring.keys = row.scoring.keys.within(work.keys);
    } else {
      ++row.head;
    }
    rows[i] = row;
    const int64_t offset = q_offsets[i] = offset_of(args.q, row.token, row.head);
    // With one buffer, the computing warps wait for the copies, so those should not have to go to DRAM.
    for (int column = 0; S::kQStages == 1 && column < args.qk_size; column += 64)
      simt::prefetch(static_cast<const Bits16*>(args.q.data) + offset + column);
  }
  simt::sync_warp();
}

template <class S>
SIMT_DEVICE void load_queries(const Call& call, Shared<S>& shared, int lane) {
  const LinePieces<S> piece(lane);
  const auto* q = static_cast<const Bits16*>(call.args.q.data) + piece.column;
  for (unsigned turn = 0;; ++turn) {
    const Work work = shared.wait_for_work(turn);
    if (work.tile.rows > 0)
      describe_rows<S>(call, work, shared.rows[turn % kWorkSlots], shared.q_offsets, lane);
    const int rows = piece.column < call.args.qk_size ? work.tile.rows : 0;
#pragma unroll 1
    for (int group = 0; group < S::kWarpgroups; ++group) {
      shared.q_rings[group].wait_for_room(turn);
#pragma unroll 8
      for (int i = 0; i < 64; i += piece.kLinesAtOnce) {
        const int row = 64 * group + i + piece.line;
        simt::copy_async(shared.q[group][turn % S::kQStages].at(i + piece.line, piece.column),
                         q + shared.q_offsets[row], row < rows);
      }
      shared.q_rings[group].filled[turn % S::kQStages].arrive_after_copies(lane);
    }
    if (work.tile.rows == 0) return finish_copies();
    shared.work_ring.give_back(turn);
  }
}

/// Loads K or V, with a bulk copy for each whole run of keys and cp.async for the rest. It skips keys that no
/// row of the tile sees, and their table entries. In V it zeroes them, and in K the mask hides them.
template <class S>
class KeyLoader {
 public:
  using Keys = typename Shared<S>::Keys;

  SIMT_DEVICE KeyLoader(const Parameters& parameters, bool of_v, int lane)
      : policy_(cache_policy(parameters.reads_keys_once)),
        args_(parameters.call.args),
        tensor_(of_v ? args_.v : args_.k),
        source_(of_v ? parameters.v : parameters.k),
        of_v_(of_v),
        lane_(lane) {}

  SIMT_DEVICE void run(Shared<S>& shared) {
    auto& ring = of_v_ ? shared.v_ring : shared.k_ring;
    Keys* stages = of_v_ ? shared.v : shared.k;
    if (!of_v_ && copied_columns() < S::kColumns) clear(stages);
    const bool has_whole_panels = source_.has_map && copied_columns() == S::kColumns;
    unsigned step = 0;
    for (unsigned turn = 0;; ++turn) {
      const Work work = shared.wait_for_work(turn);
      if (work.tile.rows == 0) break;
      shared.work_ring.give_back(turn);
      int first = work.first_key();
      do {
        const Slot run = source_.has_map ? slot_of(work, first + lane_ % kRuns * kRun) : Slot{};
        const int keys_left = work.keys.end - first;
        shared.nearly_loaded.arrive_if(!of_v_ && lane_ == 0 && keys_left > kLeadSteps * kKeys &&
                                       keys_left <= (kLeadSteps + 1) * kKeys);
        const bool is_whole = has_whole_panels && first >= work.keys.begin && keys_left >= kKeys;
        if (is_whole) {
          load_whole_step(work, run, stages[step % S::kStages], ring, step);
        } else {
          ring.wait_for_room(step);
          load_ragged_step(work, first, run, stages[step % S::kStages], ring.filled[step % S::kStages]);
        }
        ++step;
        first += kKeys;
      } while (first < work.keys.end);
    }
    ring.wait_for_room(step);
    ring.filled[step % S::kStages].arrive_if(lane_ == 0);
  }

 private:
  static constexpr int kKeys = S::kKeys;
  static constexpr int kRuns = kKeys / kRun;

  struct Slot {
    int page;
    int token;
  };

  SIMT_DEVICE int size() const { return of_v_ ? args_.v_size : args_.qk_size; }
  /// Bulk copies leave out the panels that lie wholly past the head.
  SIMT_DEVICE int copied_columns() const { return (size() + Keys::kWidth - 1) & -Keys::kWidth; }

  /// Such a panel of K meets zeros in Q, so it must be finite. In V it gives columns that are not stored.
  SIMT_DEVICE void clear(Keys* stages) const {
    auto* pieces = reinterpret_cast<uint4*>(stages);
#pragma unroll 1
    for (unsigned i = lane_; i < S::kStages * sizeof(Keys) / sizeof(uint4); i += kWarpSize) pieces[i] = {};
    finish_copies();
  }

  SIMT_DEVICE Slot slot_of(const Work& work, int key) const {
    const BlockTable& table = args_.block_table;
    if (!work.keys.holds(key)) return {};
    if (table.page_size == 0) return {0, work.tile.first_key + key};
    const int entry = static_cast<unsigned>(key) / static_cast<unsigned>(table.page_size);
    return {table.data[work.tile.request * table.request_stride + entry * table.entry_stride],
            key - entry * table.page_size};
  }

  /// Lane n passes the page slot of run n in `run`. The computing warps need a buffer again one step after
  /// they free it, so this does all that it can before it waits.
  SIMT_DEVICE void load_whole_step(const Work& work, Slot run, Keys& target, Ring<S::kStages, 1>& ring,
                                   unsigned step) const {
    Slot slots[kRuns];
    SIMT_UNROLL
    for (int i = 0; i < kRuns; ++i) slots[i] = simt::shuffle(run, i);
    ring.wait_for_room(step);
    if (is_elected()) {
      Barrier& filled = ring.filled[step % S::kStages];
      SIMT_UNROLL
      for (int i = 0; i < kRuns; ++i) copy_run(work, slots[i], S::kColumns, i * kRun, target, filled);
      filled.arrive_announcing(sizeof(Keys));
    }
    simt::sync_warp();
  }

  SIMT_DEVICE void load_ragged_step(const Work& work, int first, Slot run, Keys& target,
                                    Barrier& filled) const {
    // Lines [begin, end) of the step are covered by whole runs.
    const int begin = first < work.keys.begin ? kRun : 0;
    const int end = source_.has_map ? lesser(work.keys.end - first, kKeys) / kRun * kRun : 0;
#pragma unroll 1
    for (int line = begin; line < end; line += kRun) {
      const Slot slot = simt::shuffle(run, line / kRun);
      if (is_elected()) copy_run(work, slot, size(), line, target, filled);
    }
    if (begin > 0 && end > 0) gather(work, first, {0, begin}, target);
    gather(work, first, {end, kKeys}, target);
    finish_copies();
    if (lane_ == 0) filled.arrive_announcing(greater(end - begin, 0) * copied_columns() * 2);
  }

  SIMT_DEVICE void copy_run(const Work& work, Slot slot, int columns, int line, Keys& target,
                            Barrier& filled) const {
    SIMT_UNROLL
    for (int column = 0; column < S::kColumns; column += Keys::kWidth) {
      if (column >= columns) break;
      copy_box(target.at(line, column), source_.map, {column, {slot.token, work.tile.kv_head, slot.page}},
               policy_, filled);
    }
  }

  /// Copies with cp.async and writes zeros. An out-of-range bulk copy would fault unless page 0 were mapped.
  SIMT_DEVICE void gather(const Work& work, int first, Span lines, Keys& target) const {
    const LinePieces<S> piece(lane_);
    const auto* data = static_cast<const Bits16*>(tensor_.data) + piece.column;
    int line = lines.begin;
    Slot own = slot_of(work, first + line + lane_ % kRun);
#pragma unroll 1
    for (; line < lesser(lines.end, work.keys.end - first); line += kRun) {
      const int64_t offset =
          own.page * tensor_.page_stride + offset_of(tensor_, own.token, work.tile.kv_head);
      own = slot_of(work, first + line + kRun + lane_ % kRun);
#pragma unroll 2
      for (int i = piece.line; i < kRun; i += piece.kLinesAtOnce) {
        simt::copy_async(target.at(line + i, piece.column), data + simt::shuffle(offset, i),
                         work.keys.holds(first + line + i) && piece.column < size());
      }
    }
    if (!of_v_) return;
#pragma unroll 4
    for (line += piece.line; line < lines.end; line += piece.kLinesAtOnce)
      simt::store_vector(target.at(line, piece.column), uint4{});
  }

  std::uint64_t policy_;
  const Arguments& args_;
  const Input& tensor_;
  const Source& source_;
  bool of_v_;
  int lane_;
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent
