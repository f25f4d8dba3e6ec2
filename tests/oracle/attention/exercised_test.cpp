#include <gtest/gtest.h>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

Call normal_call(const Options& options, std::int64_t q_len, std::int64_t kv_len,
                 const Heads& heads = {2, 2, 16, 16}) {
  Call call(heads, Dtype::bf16);
  call.semantics.options = options;
  Random random(1);
  fill_normal(call.add(q_len, kv_len), random);
  return call;
}

std::string found(const Options& options, std::int64_t q_len, std::int64_t kv_len) {
  return normal_call(options, q_len, kv_len).features().text();
}

TEST(Exercised, NamesEachOptionThatMatters) {
  EXPECT_EQ(found({}, 4, 9), "");
  EXPECT_EQ(found({.causal = true}, 4, 9), "causal");
  EXPECT_EQ(found({.causal = true, .alignment = Alignment::top_left}, 4, 9), "causal, top_left");
  EXPECT_EQ(found({.window_left = 3}, 4, 9), "window");
  EXPECT_EQ(found({.window_right = 1}, 4, 9), "window");
  EXPECT_EQ(found({.scale = 0.0F}, 4, 9), "scale");
  EXPECT_EQ(found({.softcap = 1}, 4, 9), "softcap");
  EXPECT_EQ(found({.temperature_len = 4}, 4, 9), "temperature");
  EXPECT_EQ(found({.sinks = {-50, 2}}, 4, 9), "sinks");
}

TEST(Exercised, LeavesOutOptionsThatChangeNothing) {
  EXPECT_EQ(found({.causal = true}, 1, 9), "");
  EXPECT_EQ(found({.causal = true, .alignment = Alignment::top_left}, 9, 9), "causal");
  EXPECT_EQ(found({.window_left = 8}, 4, 9), "");
  EXPECT_EQ(found({.scale = 0.2501F}, 4, 9), "");
  EXPECT_EQ(found({.softcap = 1000}, 4, 9), "");
  EXPECT_EQ(found({.temperature_len = 8}, 4, 9), "");
  EXPECT_EQ(found({.sinks = {-50, -50}}, 4, 9), "");
  EXPECT_EQ(found({.scale = 2.0F, .softcap = 1}, 4, 1), "");
  EXPECT_EQ(found({.causal = true, .sinks = {1, 1}}, 4, 0), "");
}

TEST(Exercised, LooksOnlyAtTheWantedRows) {
  Call call = normal_call({.causal = true}, 4, 9);
  call.rows = {{0, 3, 4}};
  EXPECT_EQ(call.features().text(), "");
}

TEST(Exercised, AlibiPerRequestNeedsSlopesThatDiffer) {
  Call call = normal_call({}, 2, 9);
  call.requests[0].slopes = {0, 0.5};
  call.requests.push_back(call.requests[0]);
  call.rows.push_back({1, 0, 2});
  EXPECT_EQ(call.features().text(), "alibi");
  call.requests[1].slopes = {0.25, 0.5};
  EXPECT_EQ(call.features().text(), "alibi, alibi_per_request");
}

TEST(Exercised, GqaNeedsKvHeadsThatDifferOrOnlyOne) {
  EXPECT_EQ(normal_call({}, 1, 9, {4, 1, 16, 16}).features().text(), "gqa");
  Call call = normal_call({}, 1, 9, {4, 2, 16, 16});
  EXPECT_EQ(call.features().text(), "gqa");
  call.requests[0].v.fill([](std::int64_t, int, int column) { return column; });
  EXPECT_EQ(call.features().text(), "");
}

TEST(Exercised, FindsTheOneRequestThatShowsAFeature) {
  Call call({1, 1, 8, 8}, Dtype::fp16);
  call.semantics.options = {.causal = true, .window_left = 5};
  Random random(1);
  for (int i = 0; i < 1000; ++i) fill_normal(call.add(i == 617 ? 2 : 1, i == 333 ? 9 : 4), random);
  EXPECT_EQ(call.features().text(), "causal, window");
}

}  // namespace
}  // namespace attnfuzz::oracle::test
