// How large the largest cases of a run may be, which depends on the device.
#pragma once

#include <algorithm>
#include <any>
#include <cstdint>

namespace attnfuzz {

/// The limits on one large call.
struct Budget {
  std::int64_t work = 0;      ///< In multiply-adds.
  std::int64_t elements = 0;  ///< In all its tensors together.
  int row_padding =
      16;  ///< Each request counts as having this many more rows. With 16, the work is that of work_of().
};

/// `slow` is for native code on a CPU, which is usually an emulated GPU or a plain reference.
enum class Speed { slow, host, gpu };

struct RunScale {
  /// A `max_work` below the device's usual budget makes the run a slow one.
  explicit RunScale(Speed of_device = Speed::slow, std::int64_t max_work = INT64_MAX)
      : speed(of_device), most_work(max_work) {
    constexpr std::int64_t kOne = 1;
    if (speed == Speed::gpu) {
      usual = {kOne << 36, kOne << 26};
      rare = {kOne << 42, kOne << 29};
    } else if (speed == Speed::host) {
      // Matrix products on a CPU have no tiles to fill, so a decode is cheaper there than work_of() says.
      const int padding = max_work == INT64_MAX ? 3 : 16;
      usual = {kOne << 29, 3 * kOne << 23, padding};
      rare = {kOne << 31, kOne << 26, padding};
    } else {
      usual = {80'000'000, kOne << 23};
      rare = {320'000'000, kOne << 24};
    }
    is_slow = speed == Speed::slow || max_work < usual.work;
    for (Budget* budget : {&usual, &rare}) budget->work = std::min(budget->work, max_work);
  }

  Speed speed;
  Budget usual;
  Budget rare;  ///< A few calls of each run get this much.
  std::int64_t most_work;
  bool is_slow;  ///< A slow device gets fewer large calls.
  /// If set, it holds the operation's description of a model, and every case has that model's shapes.
  std::any like;
};

}  // namespace attnfuzz
