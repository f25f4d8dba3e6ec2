// Names that the reader does not know, and names that lie in nested dicts.
#include "recording/io/metadata.hpp"
#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

using ::testing::HasSubstr;

/// One request of 33 rows and keys, with 4 heads.
Archive plain_call() { return dense(recorded("right-cudnn-mqa"), true); }

Array zeros(const std::string& name, const Shape& shape, Storage storage = kFp32) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return make(name, storage, shape, std::vector<double>(count));
}

Archive under(const std::string& parent, Archive archive) {
  for (Array& array : archive.arrays) array.name = parent + array.name;
  for (Entry& entry : archive.metadata) entry.key = parent + entry.key;
  return archive;
}

Archive joined(Archive one, const Archive& other) {
  one.arrays.insert(one.arrays.end(), other.arrays.begin(), other.arrays.end());
  one.metadata.insert(one.metadata.end(), other.metadata.begin(), other.metadata.end());
  return one;
}

TEST(UnknownNames, ThatCouldChangeTheFunctionGiveNoVerdict) {
  const Archive call = plain_call();
  for (const Entry& entry :
       parse_metadata(R"({"casual": true, "isCasual": 1, "scael": 2, "attn_mask_type": "causal",
      "sparse_mode": 3, "qk_scale": 1, "logitsCap": 30, "left_window_size": 0, "mode": "sliding_window", "kv_len": 20,
      "non_causal": false, "causal_mask": true, "alibi_slopes": "a tensor", "window": {"before": 3}})")) {
    EXPECT_THAT(verdict(with(call, entry.key, entry.value)), is("refused", "--ignore " + entry.key));
  }
  constexpr Storage kTruths{Storage::Kind::boolean, 1};
  for (const Array& array : {zeros("position_bias", {7, 7}), zeros("extra", {1, 4, 33, 33}),
                             zeros("m", {33, 33}), zeros("valid", {1, 33}, kTruths), zeros("s_extra", {4})}) {
    EXPECT_THAT(verdict(with(call, array)), is("refused", "--ignore " + array.name));
  }
  EXPECT_THAT(verdict(with(call, "qk_scale", "1"), {.ignored = {"qk_scale"}}), is("right"));
}

TEST(UnknownNames, CanBeMapped) {
  const Archive call = with(without(plain_call(), {"causal"}), "casual", "True");
  EXPECT_THAT(verdict(call, {.tensors = {"causal=casual"}}), is("right"));
  EXPECT_THAT(verdict(with(call, "casual", "False"), {.tensors = {"causal=casual"}}), is("wrong"));
  EXPECT_THAT(verdict(with(plain_call(), zeros("extra", {33, 33})), {.tensors = {"bias=extra"}}),
              is("right"));
}

TEST(UnknownNames, AreHarmlessAsLabelsOrWhenOff) {
  Archive call = plain_call();
  for (const Entry& entry :
       parse_metadata(R"({"layer": 3, "step": 100, "local_rank": 1, "task": "mmlu", "capture": 2,
      "type": "prefill", "name": "causal", "test": "test_causal_window", "seq_len": 33, "max_model_len": 4096,
      "position_bias": null, "use_alibi": false, "sparse_mode": 0, "swa_window": [-1, -1], "attention_bias": false})"))
    call.metadata.push_back(entry);
  for (const Array& array : {zeros("input_ids", {1, 33}, kInt32), zeros("grad_out", {1, 4, 33, 33})})
    put(call, array);
  EXPECT_THAT(verdict(call), is("right", "not used: "));
}

TEST(NestedNames, EveryOutputIsJudged) {
  const Archive call = plain_call();
  const Archive right{{*call.find("out")}};
  const Archive inputs = under("inputs/", without(call, {"out", "lse"}));
  const Archive both =
      joined(joined(inputs, under("ref/", right)), under("mine/", with_entry(right, "out", 5, 9)));
  EXPECT_THAT(verdict(both), is("right:  ref/out", "wrong:  mine/out"));
  EXPECT_THAT(verdict(both, {.ignored = {"mine"}}), ::testing::Not(HasSubstr("wrong")));
  EXPECT_THAT(verdict(joined(call, right)), is("refused", "two different values named out"));
  EXPECT_THAT(verdict(joined(call, under("other/", {{*call.find("k")}}))),
              is("refused", "both k and other/k"));
}

TEST(NestedNames, AnOutputOrACallUnderOtherNamesIsNotPassedOver) {
  const Archive call = plain_call();
  const Shape shape = call.find("out")->shape;
  EXPECT_THAT(verdict(with(under("ref/", call), zeros("mine/triton", shape))),
              is("refused", "--output ref/out,mine/triton"));
  EXPECT_THAT(verdict(with(call, zeros("grads/x", shape))), is("right"));
  EXPECT_THAT(verdict(joined(call, under("layer1.", with_entry(call, "out", 5, 9)))),
              is("right: top", "wrong: layer1"));
  EXPECT_THAT(verdict(joined(call, {{zeros("q2", shape), zeros("k2", shape), zeros("out2", shape)}})),
              is("refused", "a further call"));
}

TEST(NestedNames, EveryCallIsJudgedWithTheOptionsAroundIt) {
  const Archive call = without(plain_call(), {"causal"});
  const Archive layers = joined(under("layers/0/", call), under("layers/1/", with(call, "causal", "False")));
  EXPECT_THAT(verdict(with(layers, "options/causal", "True")), is("right: layers/0", "wrong: layers/1"));
  EXPECT_THAT(verdict(joined(layers, under("results/", {{*call.find("out")}}))),
              is("refused", "to which of them results/out belongs"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
