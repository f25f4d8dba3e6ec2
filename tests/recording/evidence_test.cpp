// There is no pass on too little evidence, and no fault that only one of two reasonable interpretations
// shows.
#include <cmath>
#include <numbers>

#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

constexpr Storage kBf16{Storage::Kind::brain_floating, 2};

Flags stating(const std::string& name, const std::string& value) { return {{{name, value}}}; }

/// Each of three rows weighs three keys alike, so that its output is the mean of the values that it sees.
Archive means(Storage storage, const std::vector<double>& out) {
  return {{make("q", storage, {1, 3, 1, 1}, {0, 0, 0}), make("k", storage, {1, 3, 1, 1}, {1, 2, 3}),
           make("v", storage, {1, 3, 1, 1}, {1, 2, 7}), make("out", storage, {1, 3, 1, 1}, out)},
          {{"layout", "bshd"}}};
}
const std::vector<double> kMeans(3, 10.0 / 3);

TEST(Evidence, MostOfEachRequestMustBeJudged) {
  const Archive causal = with(means(kBf16, {1, 99, 99}), "causal", "true");
  EXPECT_THAT(verdict(causal), is("wrong"));
  EXPECT_THAT(verdict(with_entry(causal, "k", 1, NAN)), is("refused", "read a NaN"));
  // The log-sum-exp does not depend on V, and is right.
  const Archive with_lse =
      with(means(kBf16, {0, 0, 0}), make("lse", kFp32, {3}, std::vector(3, std::log(3))));
  EXPECT_THAT(verdict(with_entry(with_lse, "v", 0, INFINITY)), is("refused", "could not be judged"));
  EXPECT_THAT(verdict(causal, {{{"q_lens", "0"}, {"kv_lens", "0"}}}), is("refused", "no row to judge"));
}

TEST(Evidence, AMaskThatEmptiesMostRowsDoesNotExcuseThem) {
  const Array first_row = make("mask", {Storage::Kind::boolean, 1}, {1, 1, 3, 1}, {1, 0, 0});
  EXPECT_THAT(verdict(with(means(kBf16, {kMeans[0], 0, 0}), first_row)), is("right"));
  const Archive garbage = with(means(kBf16, {kMeans[0], 99, 99}), first_row);
  EXPECT_THAT(verdict(garbage), is("refused", "--masked-rows skip"));
  EXPECT_THAT(verdict(garbage, stating("masked_rows", "skip")), is("right"));
}

TEST(Evidence, MostOfAMergeMustBeJudged) {
  const auto merge = [](double part) {
    return Archive{{make("a", kBf16, {3, 1, 1}, {1, part, part}), make("b", kBf16, {3, 1, 1}, {3, 3, 3}),
                    make("out", kBf16, {3, 1, 1}, {2, 2, 2}), make("a_lse", kFp32, {1, 3}, {0, 0, 0}),
                    make("b_lse", kFp32, {1, 3}, {0, 0, 0}),
                    make("lse", kFp32, {1, 3}, std::vector(3, std::numbers::ln2))}};
  };
  EXPECT_THAT(verdict(merge(1)), is("right"));
  EXPECT_THAT(verdict(merge(NAN)), is("refused", "could not be judged"));
  EXPECT_THAT(verdict(with(merge(1), "lse_scale", "2")), is("refused", "--ignore lse_scale"));
}

TEST(Doubts, AnFp32OutputIsNotHeldToTheTypeThatItsInputsHappenToFit) {
  EXPECT_THAT(verdict(means(kFp32, kMeans)), is("right", "fp32"));
  const Archive slightly_off = means(kFp32, std::vector(3, 1.001 * kMeans[0]));
  EXPECT_THAT(verdict(slightly_off), is("refused", "--dtype bf16 or --dtype fp32"));
  EXPECT_THAT(verdict(slightly_off, stating("dtype", "fp32")), is("wrong"));
  EXPECT_THAT(verdict(slightly_off, stating("dtype", "bf16")), is("right"));
  EXPECT_THAT(verdict(means(kFp32, std::vector(3, 1.1 * kMeans[0]))), is("wrong"));
}

TEST(Doubts, AFloatingMaskOfOnesAndZerosMayChooseKeys) {
  const auto masked = [](const char* name, double out) {
    return with(means(kBf16, {out, out, out}), make(name, kFp32, {1, 1, 1, 3}, {1, 1, 0}));
  };
  const double added = (3 * std::numbers::e + 7) / (2 * std::numbers::e + 1);
  for (const double out : {1.5, added})
    EXPECT_THAT(verdict(masked("attention_mask", out)), is("refused", "--mask-true keeps"));
  EXPECT_THAT(verdict(masked("attention_mask", 1.5), stating("mask_true", "keeps")), is("right"));
  EXPECT_THAT(verdict(masked("attention_mask", 1.5), stating("mask_true", "adds")), is("wrong"));
  EXPECT_THAT(verdict(masked("attn_mask", added)), is("right"));
  EXPECT_THAT(verdict(masked("attn_mask", 1.5)), is("refused", "--mask-true keeps"));
  EXPECT_THAT(verdict(masked("attn_mask", 5)), is("wrong"));
  EXPECT_THAT(verdict(masked("bias", added)), is("right"));
  EXPECT_THAT(verdict(masked("bias", 1.5)), is("refused", "--tensor mask=bias"));
  EXPECT_THAT(verdict(masked("bias", 1.5), stating("mask_true", "adds")), is("wrong"));
}

TEST(Doubts, NamelessBytesMayBeOfAnFnuzType) {
  // These bits are 1, 2 and 4 in e4m3, and half of that in e4m3fnuz.
  const auto in_bytes = [](double out) {
    const auto bytes = [](const char* name) {
      return Array(name, {Storage::Kind::opaque_byte}, {1, 3, 1, 1}, copy_of(std::string{0x38, 0x40, 0x48}));
    };
    return with(with(means(kBf16, {out, out, out}), bytes("k")), bytes("v"));
  };
  EXPECT_THAT(verdict(in_bytes(7.0 / 3)), is("right"));
  EXPECT_THAT(verdict(in_bytes(7.0 / 6)), is("refused", "e4m3fnuz"));
  EXPECT_THAT(verdict(in_bytes(7.0 / 6), stating("kv_dtype", "e4m3")), is("wrong"));
  EXPECT_THAT(verdict(in_bytes(9)), is("wrong"));
}

TEST(Doubts, TheLengthsOfKeysMayCountRowsToo) {
  const auto two_keys = [](double last) { return with(means(kBf16, {1.5, 1.5, last}), "seqused_k", "2"); };
  EXPECT_THAT(verdict(two_keys(1.5)), is("right"));
  EXPECT_THAT(verdict(two_keys(0)), is("refused", "--q-lens"));
}

TEST(Types, AnOutputOfAnotherTypeThanIsStatedIsAFault) {
  EXPECT_THAT(verdict(means(kBf16, kMeans), stating("out_dtype", "fp32")),
              is("wrong", "out is stored as bf16"));
  EXPECT_THAT(verdict(means(kFp32, kMeans), stating("out_dtype", "fp16")), is("wrong", "fp16 cannot hold"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
