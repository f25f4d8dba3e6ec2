// Tests for every kernel, and for a particular one. attention_test.cpp instantiates both.
#pragma once

#include "batch.hpp"
#include "on_each_back_end.hpp"

namespace attnfuzz::kernels::testing {

class Attention : public OnEachBackEnd {
 protected:
  static Kernel kernel() {
    if (GetParam().ends_with("plain")) return back_end().plain;
    if (GetParam().ends_with("decode")) return back_end().decode;
    return [](const Arguments& arguments) {
      Arguments chosen = arguments;
      (GetParam().ends_with("hopper") ? chosen.hopper : chosen.portable) = true;
      return back_end().prefill(chosen);
    };
  }

  static ::testing::AssertionResult is_right(const Scenario& scenario) {
    const Batch batch(back_end(), scenario);
    const Status status = kernel()(batch.arguments);
    return status.ok() ? batch.is_right() : ::testing::AssertionFailure() << status.reason;
  }

  static std::vector<std::uint32_t> first_bits(const Scenario& scenario) {
    const Batch batch(back_end(), scenario);
    EXPECT_EQ(kernel()(batch.arguments).reason, "");
    return batch.bits_of(0);
  }
};

class OneKernel : public OnEachBackEnd {
 protected:
  static ::testing::AssertionResult is_right(Kernel kernel, const Scenario& scenario) {
    const Batch batch(back_end(), scenario);
    const Status status = kernel(batch.arguments);
    return status.ok() ? batch.is_right() : ::testing::AssertionFailure() << status.reason;
  }
};

}  // namespace attnfuzz::kernels::testing
