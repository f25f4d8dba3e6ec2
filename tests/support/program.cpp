#include "tests/support/program.hpp"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cstdlib>
#include <fstream>

#include "report/text.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::testing {

namespace fs = std::filesystem;

namespace {

fs::path bin_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

}  // namespace

Field Ran::json() {
  if (!document) document = parse_json(out);
  return {*document, ""};
}

ProgramTest::ProgramTest() {
  std::string name = fs::temp_directory_path() / "attnfuzz-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make a scratch folder");
  folder_ = name;
  fs::create_directory_symlink(bin_folder().parent_path() / "test-subjects", folder_ / "subjects");
}

ProgramTest::~ProgramTest() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

Ran ProgramTest::sh(const std::string& command) const {
  const std::string script = fmt::format(
      "unset ATTNFUZZ_COMMAND; cd {} && PATH={}:\"$PATH\" && ({}\n) >.stdout 2>.stderr </dev/null",
      report::shell_word(folder_.string()), report::shell_word(bin_folder().string()), command);
  // NOLINTNEXTLINE(bugprone-command-processor): the tests are shell commands, as users type them.
  const int status = std::system(script.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder_ / ".stdout"),
          read_file(folder_ / ".stderr")};
}

void ProgramTest::write(const std::string& name, const std::string& text) const {
  std::ofstream(folder_ / name, std::ios::binary) << text;
}

void ProgramTest::expect_no_verdict(const std::string& command, const std::string& words) const {
  const Ran ran = sh(command);
  EXPECT_EQ(ran.code, 2) << command;
  EXPECT_THAT(ran.out + ran.err, ::testing::HasSubstr(words)) << command;
}

bool ProgramTest::has_gpu() const { return sh("attnfuzz list --device cuda").code == 0; }

}  // namespace attnfuzz::testing
