// Both oracles against what real kernels gave on a GPU.
#include <gtest/gtest.h>

#include <iostream>

#include "tests/oracle/attention/causes/misread.hpp"
#include "tests/oracle/attention/recording.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// Keeps the first and last row of each request, which the multiprecision oracle has time for.
Call sampled(Call call) {
  std::vector<RowRange> rows;
  for (const RowRange& range : call.rows) {
    if (range.end > 0) rows.push_back({range.request, 0, 1});
    if (range.end > 1) rows.push_back({range.request, range.end - 1, range.end});
  }
  call.rows = rows;
  return call;
}

TEST(Recordings, RightKernelsPass) {
  for (const std::string name :
       {"cudnn-mqa", "fa2-causal-ragged", "fa2-noncausal-scale", "fa2-rows-without-keys", "fa2-window",
        "flex-alibi", "sglang-decode-sinks", "sglang-decode-temperature", "sglang-extend-temperature",
        "sglang-extend-temperature-softcap"}) {
    SCOPED_TRACE(name);
    const Call call = read_recording("right-" + name);
    const Tally fast = call.verdict().tally;
    const Tally exact = sampled(call).verdict({Precision::exact}).tally;
    for (const Tally& tally : {fast, exact}) {
      EXPECT_EQ(tally.wrong, 0);
      EXPECT_GT(tally.judged, 20 * tally.not_judged);
    }
    std::cout << name << ": largest error over bound " << fast.worst_ratio << '\n';
  }
}

struct WrongRecording {
  const char* name;
  Output output;
};

TEST(Recordings, WrongKernelsFail) {
  for (const auto& [name, output] : {WrongRecording{"wrong-gqa-heads-interleaved", Output::out},
                                     {"wrong-lse-base-2", Output::lse},
                                     {"wrong-prefix-length", Output::out},
                                     {"wrong-temperature-left-out", Output::out},
                                     {"wrong-top-left-causal", Output::out},
                                     {"wrong-window-one-wider", Output::out}}) {
    SCOPED_TRACE(name);
    const Call call = read_recording(name);
    for (const Verdict& verdict : {call.verdict(), sampled(call).verdict({Precision::exact})}) {
      ASSERT_TRUE(verdict.mismatch);
      EXPECT_GT(verdict.tally.wrong, 0);
      EXPECT_EQ(verdict.mismatch->output, output);
    }
  }
}

TEST(Recordings, WrongKernelsGetTheirCause) {
  for (const auto& [name, mistake] : {std::pair{"wrong-gqa-heads-interleaved", "kv_head_modulo"},
                                      {"wrong-lse-base-2", "lse_base_2"},
                                      {"wrong-temperature-left-out", "no_temperature"},
                                      {"wrong-top-left-causal", "top_left"},
                                      {"wrong-window-one-wider", "window_left"}}) {
    const Explanation explanation = explain(read_recording(name));
    // In a decode batch, two wrong positions leave the temperature out as well.
    ASSERT_EQ(explanation.causes.size(), std::string_view(mistake) == "no_temperature" ? 3U : 1U) << name;
    ASSERT_EQ(explanation.causes[0].departures.size(), 1U) << name;
    EXPECT_EQ(explanation.causes[0].departures[0].name, mistake);
  }
  EXPECT_EQ(explain(read_recording("wrong-window-one-wider")).causes.at(0).text,
            "the window is 1 key too wide (16, not 15)");

  // It also saw keys that are not in the file.
  const Explanation prefix = explain(read_recording("wrong-prefix-length"));
  EXPECT_TRUE(prefix.causes.empty() && prefix.consistent_with.empty());
  ASSERT_EQ(prefix.nearest.value().departures.size(), 1U);
  EXPECT_EQ(prefix.nearest->departures[0].name, "no_causal");
}

TEST(Recordings, WrongKernelsPassAsWhatTheyReallyComputed) {
  const auto wrong_after = [](const char* name, void (*reread)(Semantics&)) {
    Call call = read_recording(name);
    reread(call.semantics);
    return call.verdict().tally.wrong;
  };
  EXPECT_EQ(wrong_after("wrong-lse-base-2", [](Semantics& s) { s.conventions.lse_base = LseBase::two; }), 0);
  EXPECT_EQ(wrong_after("wrong-temperature-left-out", [](Semantics& s) { s.options.temperature_len = 0; }),
            0);
  EXPECT_EQ(
      wrong_after("wrong-top-left-causal", [](Semantics& s) { s.options.alignment = Alignment::top_left; }),
      0);
  EXPECT_EQ(wrong_after("wrong-window-one-wider", [](Semantics& s) { s.options.window_left = 16; }), 0);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
