// Subjects that merge, and dumps of merges, through the program.
#include <gmock/gmock.h>

#include <cmath>

#include "problem/case.hpp"
#include "problem/result/outcome.hpp"
#include "recording/io/formats.hpp"
#include "tests/faulty/merge_models.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;

class Merges : public ProgramTest {
 protected:
  Ran check(const std::string& name, const std::string& flags = "--fail-fast") const {
    return sh("attnfuzz check --json --jobs 1 --cases 60 " + flags + " subjects/faulty_merges.so:" + name);
  }

  /// `names` are those of a, its log-sum-exp, b, its, and the result's two.
  void dump(const std::string& file, const std::array<const char*, 6>& names, faulty::MergeModel model,
            LseLayout layout, int tokens = 5) const {
    constexpr int kDumpHeads = 3;
    constexpr int kDumpSize = 4;
    std::array<std::vector<float>, 6> all;
    for (int i = 0; i < 6; ++i)
      all.at(i).resize(std::size_t{1} * tokens * kDumpHeads * (i % 2 == 0 ? kDumpSize : 1));
    for (int row = 0; row < tokens * kDumpHeads; ++row) {
      const int place = layout == LseLayout::th ? row : row % kDumpHeads * tokens + row / kDumpHeads;
      all[1][place] = row % 4 == 3 ? INFINITY : 3 * std::sin(row * 1.7F);
      all[3][place] = row % 7 == 3 ? -INFINITY : 3 * std::cos(row * 0.9F);
      all[5][place] = model.weigh(all[1][place], all[3][place]);
      for (int i = row * kDumpSize; i < (row + 1) * kDumpSize; ++i) {
        all[0][i] = std::sin(i * 2.3F);
        all[2][i] = std::cos(i * 0.7F);
        all[4][i] = model.value(all[0][i], all[2][i]);
      }
    }
    recording::Archive archive;
    for (int i = 0; i < 6; ++i) {
      using recording::Shape;
      const Shape of_lse = layout == LseLayout::th ? Shape{tokens, kDumpHeads} : Shape{kDumpHeads, tokens};
      archive.arrays.emplace_back(names.at(i), recording::Storage::of(Dtype::fp32),
                                  i % 2 == 0 ? Shape{tokens, kDumpHeads, kDumpSize} : of_lse,
                                  recording::copy_of({reinterpret_cast<const char*>(all.at(i).data()),
                                                      all.at(i).size() * sizeof(float)}));
    }
    write(file, recording::safetensors_bytes(archive));
  }

  static std::vector<std::string> causes_of(Ran& ran) {
    const Field causes = ran.finding().at("explanation").at("causes");
    std::vector<std::string> names;
    for (std::size_t i = 0; i < causes.size(); ++i) {
      const Field departures = causes.at(i).at("departures");
      for (std::size_t j = 0; j < departures.size(); ++j)
        names.push_back(departures.at(j).at("name").as<std::string>());
    }
    return names;
  }

  static constexpr std::array kVllmNames{"prefix_output", "prefix_lse", "suffix_output",
                                         "suffix_lse",    "output",     "output_lse"};
};

TEST_F(Merges, ThatAreRightPassUnderEitherConvention) {
  for (const char* name : {"right", "right_in_base_2"}) {
    Ran ran = check(name);
    ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
    for (const char* feature : {"one_empty", "both_empty", "lse"})
      EXPECT_GT(ran.subject().at("features").at(feature).as<int>(), 0);
  }
}

TEST_F(Merges, WithAMistakeFailForThatCauseAlone) {
  for (const char* name : {"plus_infinity_not_empty", "both_empty_nan", "weights_swapped", "no_maximum",
                           "empty_output_read", "lse_is_maximum", "lse_base", "lse_transposed"}) {
    Ran ran = check(name);
    ASSERT_EQ(ran.code, 1) << name << ran.out << ran.err;
    EXPECT_THAT(causes_of(ran), ::testing::ElementsAre(name));
    const auto smallest = load_case(folder_ / ran.finding().at("file").as<std::string>()).as<merge::Case>();
    EXPECT_LE(smallest.tokens * smallest.heads, 6) << name;
  }
}

TEST_F(Merges, WithAnUnknownMistakeGetNoCauseAndReplay) {
  Ran ran = check("narrow_weights");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  EXPECT_THAT(causes_of(ran), ::testing::IsEmpty());
  const auto file = ran.finding().at("file").as<std::string>();
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
  EXPECT_EQ(sh("attnfuzz replay --device cpu " + file).code, 0);
  EXPECT_EQ(sh("attnfuzz replay --device cpu --subject plain " + file).code, 2);
}

TEST_F(Merges, MustWriteTheirResultAndNothingElse) {
  using Expected = std::tuple<const char*, Fault, const char*>;
  for (const auto& [name, fault, words] : {Expected{"skips_empty_rows", Fault::wrong_output, "never written"},
                                           {"writes_part", Fault::changed_input, "buffer of b changed"},
                                           {"writes_gap", Fault::stray_write, "no element lies there"},
                                           {"overruns", Fault::crash, "SEGV"}}) {
    Ran ran = check(name);
    ASSERT_EQ(ran.code, 1) << name << ran.out << ran.err;
    EXPECT_EQ(ran.finding().at("fault").as<Fault>(), fault);
    EXPECT_THAT(ran.finding().at("detail").as<std::string>(), HasSubstr(words));
  }
}

TEST_F(Merges, AreJudgedFromDumpsUnderTheUsualNames) {
  faulty::MergeModel in_base_2;
  in_base_2.base_2 = true;
  dump("vllm.safetensors", kVllmNames, {}, LseLayout::ht);
  dump("square.safetensors", kVllmNames, {}, LseLayout::th, 3);
  dump("flashinfer.safetensors", {"v_a", "s_a", "v_b", "s_b", "v_merged", "s_merged"}, in_base_2,
       LseLayout::th);
  dump("own.safetensors", {"x", "lx", "y", "ly", "out", "lse"}, {}, LseLayout::th);
  for (const auto& [words, code, said] : std::initializer_list<std::tuple<const char*, int, const char*>>{
           {"vllm.safetensors", 0, "5 tokens, 3 heads of 4, fp32, LSEs [heads, tokens] in base e"},
           {"vllm.safetensors --empty-lse +inf", 1, "an infinite log-sum-exp of the wrong sign"},
           {"vllm.safetensors --lse-base 2", 1, "give --lse-base e"},
           {"square.safetensors", 0, "read as [T, H]"},
           {"square.safetensors --lse-layout ht", 1, "indexed as [tokens, heads], not"},
           {"flashinfer.safetensors", 0, "in base 2"},
           {"flashinfer.safetensors --lse-base e", 1, "taken to be in base 2"},
           {"own.safetensors --tensor a=x --tensor a_lse=lx --tensor b=y --tensor b_lse=ly", 0, "PASS"}}) {
    const Ran ran = sh(std::string("attnfuzz judge ") + words);
    EXPECT_EQ(ran.code, code) << words << ran.out << ran.err;
    EXPECT_THAT(ran.out, HasSubstr(said));
  }
  expect_no_verdict("attnfuzz judge vllm.safetensors --lse-layout th", "as --lse-layout says");
  expect_no_verdict("attnfuzz judge own.safetensors --tensor a_lse=lx", "give --tensor a=NAME");
}

TEST_F(Merges, InADumpGetTheirCause) {
  faulty::MergeModel model;
  model.mistake = faulty::MergeMistake::plus_infinity_not_empty;
  dump("wrong.safetensors", kVllmNames, model, LseLayout::ht);
  Ran ran = sh("attnfuzz judge --json wrong.safetensors");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  EXPECT_THAT(causes_of(ran), ::testing::ElementsAre("plus_infinity_not_empty"));
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
}

}  // namespace
}  // namespace attnfuzz::testing
