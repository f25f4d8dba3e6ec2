// Calls whose values are chosen to push a right kernel out of the bound.
#pragma once

#include "tests/oracle/attention/flash_model.hpp"

namespace attnfuzz::oracle::test {

struct Hostile {
  Call call;  ///< One request of two rows in one head.
  FlashModel model;
  std::string text;
};

struct HostileShape {
  std::optional<int> keys;  ///< Unset, up to 300.
  bool dense_mask = false;
  bool for_tensor_cores = false;  ///< A 16-bit type, and V as wide as K.
  bool fp8 = false;               ///< K, V and sometimes Q, mostly with descales.
};

/// The call declares `steps`, so the model takes them.
Hostile draw_hostile(Random& random, EnumSet<Step> steps, const HostileShape& shape);

/// `usual`, or ATTNFUZZ_TRIALS for the longer runs that the docs report.
int trials(int usual);

/// Draws the choices in which right kernels differ.
FlashModel any_model(Random& random);

}  // namespace attnfuzz::oracle::test
