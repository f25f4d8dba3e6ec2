// The warps that gather keys. Each takes 16 keys of every step, and writes zeros for those that are invalid.
#pragma once

#include "quantised.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent {

template <class Keys>
class Loader {
 public:
  SIMT_DEVICE Loader(const typename Keys::Parameters& parameters, Shared<Keys>& shared, int warp, int lane)
      : parameters_(parameters), shared_(shared), warp_(warp), lane_(lane) {}

  /// A key's entry in its table or list is read a step before its copies, so that the warp need not wait for
  /// it.
  SIMT_DEVICE void run() {
    const unsigned steps = shared_.piece.steps();
    int entry = entry_of(0);
#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
      const int own_entry = entry;
      entry = entry_of(step + 1);
      if constexpr (!Keys::kIsListed) {
        if (parameters_.source.has_map && __all_sync(~0U, has_key(step))) {
          load_run(step, own_entry);
          continue;
        }
      }
      own_ = has_key(step) ? shared_.piece.address_of(parameters_, own_key(step), own_entry) : nullptr;
      // This is the order in which the slots become free.
      load_tail(step);
      load_half(2 * step);
      load_half(2 * step + 1);
    }
    finish_copies();
    if (is_quantised() && steps > 0) widen(2 * steps - 1);
  }

 private:
  SIMT_DEVICE bool is_quantised() const { return Keys::is_quantised(parameters_); }
  SIMT_DEVICE int size() const { return parameters_.call.args.qk_size; }
  SIMT_DEVICE int own_key(unsigned step) const {
    return shared_.piece.first_key() + static_cast<int>(step) * kKeys + 16 * warp_ + lane_ % 16;
  }

  SIMT_DEVICE bool has_key(unsigned step) const { return shared_.piece.keys.holds(own_key(step)); }
  SIMT_DEVICE int entry_of(unsigned step) const {
    return has_key(step) ? shared_.piece.entry_of(parameters_, own_key(step)) : 0;
  }

  /// Loads the warp's keys of a step with bulk copies, which leave the computing warps' accesses undisturbed.
  SIMT_DEVICE void load_run(unsigned step, int page) const {
    const BoxCorner corner = simt::shuffle(
        BoxCorner{0, {shared_.piece.token_of(parameters_, own_key(step)), shared_.piece.tile.kv_head, page}},
        0);
    load_boxes(shared_.tail_ring, shared_.tails, step, corner, kTailColumn);
    load_boxes(shared_.half_ring, shared_.halves, 2 * step, corner, 0);
    load_boxes(shared_.half_ring, shared_.halves, 2 * step + 1, corner, kHalfColumns);
  }

  template <class Buffer, int kSlots>
  SIMT_DEVICE void load_boxes(Ring<kSlots, 1>& ring, Buffer (&slots)[kSlots], unsigned turn, BoxCorner corner,
                              int first_column) const {
    ring.wait_for_room(turn);
    if (is_elected()) {
      Barrier& filled = ring.filled[turn % kSlots];
      SIMT_UNROLL
      for (int column = 0; column < Buffer::kColumns; column += Buffer::kWidth) {
        corner.column = first_column + column;
        copy_box(slots[turn % kSlots].at(kRun * warp_, column), parameters_.source.map, corner,
                 cache_policy(parameters_.call.slots_per_request == 1), filled);
      }
      filled.arrive_announcing(2 * kRun * Buffer::kColumns);
    }
    simt::sync_warp();
  }

  /// Copies the columns from `first_column` on, which start at byte `first_byte` of a key. Eight lanes share
  /// a line.
  template <class Buffer>
  SIMT_DEVICE void copy(Buffer& target, int first_column, int first_byte) const {
#pragma unroll 1
    for (int line = lane_ / 8; line < 16; line += 4) {
      const char* key = simt::shuffle(own_, line);
      const char* source = key + (first_byte + lane_ % 8 * 16);
      const int columns = key != nullptr ? size() - first_column - lane_ % 8 * 8 : 0;
      SIMT_UNROLL
      for (int column = 0; column < Buffer::kColumns; column += Buffer::kWidth)
        simt::copy_async(target.at({16 * warp_ + line, lane_ % 8 * 8}, 0, column),
                         source + int64_t{2} * column, column < columns);
    }
  }

  SIMT_DEVICE void load_tail(unsigned step) {
    const unsigned valid = __ballot_sync(~0U, own_ != nullptr);
    shared_.tail_ring.wait_for_room(step);
    copy(shared_.tails[step % kTailSlots], kTailColumn,
         is_quantised() ? quantised::kTailByte : 2 * kTailColumn);
    if (lane_ == 0) shared_.valid[step % kTailSlots][warp_] = valid;
    shared_.tail_ring.filled[step % kTailSlots].arrive_after_copies(lane_);
  }

  /// The codes of one half are widened while those of the next are on their way.
  SIMT_DEVICE void load_half(unsigned turn) {
    lane_ = unhoistable(lane_);
    Half& target = shared_.halves[turn % kHalfSlots];
    const int first_column = static_cast<int>(turn % 2) * kHalfColumns;
    shared_.half_ring.wait_for_room(turn);
    if (!is_quantised()) {
      copy(target, first_column, 2 * first_column);
      return shared_.half_ring.filled[turn % kHalfSlots].arrive_after_copies(lane_);
    }
    quantised::start_copies(own_, first_column, target, 16 * warp_, lane_);
    simt::commit_copies();
    simt::wait_copies<1>();
    if (turn > 0) widen(turn - 1);
  }

  SIMT_DEVICE void widen(unsigned turn) const {
    quantised::widen(shared_.halves[turn % kHalfSlots], 16 * warp_, lane_);
    simt::sync_warp();
    shared_.half_ring.filled[turn % kHalfSlots].arrive_if(lane_ == 0);
  }

  const typename Keys::Parameters& parameters_;
  Shared<Keys>& shared_;
  int warp_;
  int lane_;
  const char* own_ = nullptr;  ///< Lanes n and n + 16 know the address of the warp's n-th key in the step.
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent
