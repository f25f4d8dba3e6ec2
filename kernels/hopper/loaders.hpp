// The warps that load Q, K and V.
#pragma once

#include "block.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// Assigns each lane of a warp a 16-byte piece of a line, which is one vector of Q, K, V or the output.
template <class S>
struct LinePieces {
  static constexpr int kPerLine = S::kColumns / 8;
  static constexpr int kLinesAtOnce = kWarpSize / kPerLine;

  SIMT_DEVICE explicit LinePieces(unsigned lane) : line(lane / kPerLine), column(lane % kPerLine * 8) {}

  int line;
  int column;
};

template <class S>
SIMT_DEVICE void load_queries(const Arguments& args, Shared<S>& shared, int lane) {
  const LinePieces<S> piece(lane);
  const auto* q = static_cast<const typename S::Element*>(args.q.data) + piece.column;
  for (unsigned turn = 0;; ++turn) {
    const int rows = shared.wait_for_work(turn).tile.rows;
    if (rows == 0) return shared.q_loaded[turn % 2].arrive();
#pragma unroll 8
    for (int i = 0; i < S::kRows; i += piece.kLinesAtOnce) {
      const int line = i + piece.line;
      simt::copy_async(shared.q[turn % 2].at(line, piece.column), q + shared.q_offsets[turn % 3][line],
                       line < rows && piece.column < args.qk_size);
    }
    finish_copies();
    shared.q_loaded[turn % 2].arrive();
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
      : args_(parameters.call.args),
        tensor_(of_v ? args_.v : args_.k),
        source_(of_v ? parameters.v : parameters.k),
        of_v_(of_v),
        lane_(lane) {}

  SIMT_DEVICE void run(Shared<S>& shared) {
    auto& ring = of_v_ ? shared.v_ring : shared.k_ring;
    Keys* stages = of_v_ ? shared.v : shared.k;
    unsigned step = 0;
    for (unsigned turn = 0;; ++turn) {
      const Work work = shared.wait_for_work(turn);
      if (work.tile.rows == 0) break;
      shared.work_ring.give_back(turn);
      int first = work.first_key();
      do {
        const Slot run = source_.has_map ? slot_of(work, first + lane_ % kRuns * kRun) : Slot{};
        ring.wait_for_room(step);
        load_step(work, first, run, stages[step % S::kStages], ring.filled[step % S::kStages]);
        ++step;
        first += kKeys;
      } while (first < work.keys.end);
    }
    ring.wait_for_room(step);
    ring.filled[step % S::kStages].arrive_if(lane_ == 0);
  }

 private:
  static constexpr int kRuns = kKeys / kRun;

  struct Slot {
    int page;
    int token;
  };

  SIMT_DEVICE Slot slot_of(const Work& work, int key) const {
    const BlockTable& table = args_.block_table;
    if (!work.keys.holds(key)) return {};
    if (table.page_size == 0) return {0, work.tile.first_key + key};
    const int entry = static_cast<unsigned>(key) / static_cast<unsigned>(table.page_size);
    return {table.data[work.tile.request * table.request_stride + entry * table.entry_stride],
            key - entry * table.page_size};
  }

  /// Lane n passes the page slot of run n in `run`.
  SIMT_DEVICE void load_step(const Work& work, int first, Slot run, Keys& target, Barrier& filled) const {
    // Lines [begin, end) of the step are covered by whole runs.
    const int begin = first < work.keys.begin ? kRun : 0;
    const int end = source_.has_map ? lesser(work.keys.end - first, kKeys) / kRun * kRun : 0;
    if (begin == 0 && end == kKeys) {
      SIMT_UNROLL
      for (int line = 0; line < kKeys; line += kRun) copy_run(work, run, line, target, filled);
    } else {
#pragma unroll 1
      for (int line = begin; line < end; line += kRun) copy_run(work, run, line, target, filled);
      if (begin > 0 && end > 0) gather(work, first, {0, begin}, target);
      gather(work, first, {end, kKeys}, target);
      finish_copies();
    }
    if (lane_ == 0) filled.arrive_announcing(greater(end - begin, 0) * S::kColumns * 2);
  }

  SIMT_DEVICE void copy_run(const Work& work, Slot run, int line, Keys& target, Barrier& filled) const {
    const Slot slot = simt::shuffle(run, line / kRun);
    if (!is_elected()) return;
    SIMT_UNROLL
    for (int column = 0; column < S::kColumns; column += Keys::kWidth)
      copy_box(target.at(line, column), source_.map, {column, slot.token, work.tile.kv_head, slot.page},
               filled);
  }

  /// Copies with cp.async and writes zeros. An out-of-range bulk copy would fault unless page 0 were mapped.
  SIMT_DEVICE void gather(const Work& work, int first, Span lines, Keys& target) const {
    const LinePieces<S> piece(lane_);
    const auto* data = static_cast<const typename S::Element*>(tensor_.data) + piece.column;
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
                         work.keys.holds(first + line + i) && piece.column < args_.qk_size);
      }
    }
    if (!of_v_) return;
#pragma unroll 4
    for (line += piece.line; line < lines.end; line += piece.kLinesAtOnce)
      simt::store_vector(target.at(line, piece.column), uint4{});
  }

  const Arguments& args_;
  const Input& tensor_;
  const Source& source_;
  bool of_v_;
  int lane_;
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
