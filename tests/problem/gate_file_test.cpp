#include "problem/gate/gate_file.hpp"

#include <gmock/gmock.h>

#include "tests/support/errors.hpp"

namespace attnfuzz {
namespace {

const std::string kOneSubject = "[[subject]]\nname = 'plain'\n";

TEST(GateFile, NamesTheKeyAtFault) {
  const std::string known = kOneSubject + "[[known]]\nreason = 'not done yet'\nwhen = ";
  const std::vector<std::pair<std::string, std::string>> bad{
      {kOneSubject + "contrat = 'x'\n", "subject[0]: unknown key \"contrat\""},
      {kOneSubject + "seed = 3\n", "subject[0]: unknown key \"seed\""},
      {"cases = \n", "line 1: not valid TOML"},
      {"cases = 0\n" + kOneSubject, "cases: is 0"},
      {"version = 2\n" + kOneSubject, "upgrade attnfuzz"},
      {kOneSubject + "[[known]]\nwhen = { q_len = 1 }\n", "known[0]: \"reason\" is missing"},
      {known + "{}\n", "would excuse every failure"},
      {known + "{ kvlen = 3 }\n", "did you mean \"kv_len\"?"},
      {std::string("\xff\xfes\0", 4), "is not UTF-8 text"}};
  for (const auto& [text, words] : bad)
    EXPECT_THAT(error_of(parse_gate_file, text), ::testing::HasSubstr(words));
}

TEST(GateFile, IgnoresAGeneratorVersion) {
  EXPECT_EQ(parse_gate_file("generator_version = 99\n" + kOneSubject).subjects.at(0).name, "plain");
}

}  // namespace
}  // namespace attnfuzz
