#pragma once

#include <gtest/gtest.h>

#include "attnfuzz/simt/cpu_runtime.hpp"
#include "back_end.hpp"

namespace attnfuzz::kernels::testing {

/// Undoes a test's changes to the CPU back end's settings.
class WithSettings : public ::testing::Test {
 protected:
  void TearDown() override { simt::cpu::settings() = {}; }
};

/// The parameter is "cpu" or "cuda", or starts with one of them.
class OnEachBackEnd : public WithSettings, public ::testing::WithParamInterface<std::string> {
 public:
  static std::string name(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

 protected:
  void SetUp() override {
    if (!on_cpu() && cuda_back_end() == nullptr) GTEST_SKIP() << "no GPU";
  }

  static bool on_cpu() { return GetParam().starts_with("cpu"); }
  static const BackEnd& back_end() { return on_cpu() ? cpu_back_end() : *cuda_back_end(); }
};

}  // namespace attnfuzz::kernels::testing
