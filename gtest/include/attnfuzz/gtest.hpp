// attnfuzz's verdicts as GoogleTest assertions:
//
//   EXPECT_TRUE(attnfuzz::gtest::passes_check("./libmine.so", {"--device", "cpu"}));
//
// The subject and the options are written as on the command line. The result's message is attnfuzz's report.
// If attnfuzz reaches no verdict, the current test fails, even under EXPECT_FALSE.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "gtest/process.hpp"

/// The CMake target attnfuzz::gtest sets this to the installed program.
#ifndef ATTNFUZZ_PROGRAM
#define ATTNFUZZ_PROGRAM "attnfuzz"
#endif

/// Skips the current test if there is no GPU. Use it in a test's body or in SetUp().
#define ATTNFUZZ_SKIP_WITHOUT_GPU()                                               \
  do {                                                                            \
    const ::testing::AssertionResult attnfuzz_gpu = ::attnfuzz::gtest::has_gpu(); \
    if (!attnfuzz_gpu) GTEST_SKIP() << attnfuzz_gpu.message();                    \
  } while (false)

namespace attnfuzz::gtest {

/// Command-line arguments, one per element, as in {"--cases", "200"}.
using Options = std::vector<std::string>;

namespace detail {

inline constexpr int kPassed = 0;
inline constexpr int kAtFault = 1;
inline constexpr int kNoVerdict = 2;

inline ::testing::AssertionResult no_verdict(const std::string& why) {
  ADD_FAILURE() << "attnfuzz gave no verdict:\n" << why;
  return ::testing::AssertionFailure() << "attnfuzz gave no verdict";
}

inline ::testing::AssertionResult verdict_of(const char* command, Options words, const std::string& operand) {
  words.insert(words.begin(), {ATTNFUZZ_PROGRAM, command});
  // Otherwise a file whose name starts with a dash would be read as an option.
  words.push_back(!operand.empty() && operand.front() == '-' ? "./" + operand : operand);
  const Ran ran = run_program(words);
  if (ran.exit_code != kPassed && ran.exit_code != kAtFault) return no_verdict(ran.output);
  return ::testing::AssertionResult(ran.exit_code == kPassed) << "\n" << ran.output;
}

}  // namespace detail

/// Runs the property suites, as `attnfuzz check` does.
inline ::testing::AssertionResult passes_check(const std::string& subject, const Options& options = {}) {
  return detail::verdict_of("check", options, subject);
}

/// Runs the case in a file, or those in a folder, as `attnfuzz replay` does.
inline ::testing::AssertionResult passes_replay(const std::string& subject, const std::string& path,
                                                Options options = {}) {
  options.insert(options.begin(), {"--subject", subject});
  return detail::verdict_of("replay", options, path);
}

/// Runs one case, given as the text of its file. The report's replay command names a temporary copy, which is
/// kept unless the case passes.
inline ::testing::AssertionResult passes_case(const std::string& subject, const std::string& json,
                                              const Options& options = {}) {
  const std::string suffix = ".json";
  std::string path = ::testing::TempDir() + "attnfuzz-case-XXXXXX" + suffix;
  const int file = mkstemps(path.data(), static_cast<int>(suffix.size()));
  if (file < 0) return detail::no_verdict("cannot make " + path + ": " + std::strerror(errno));
  const bool written = write(file, json.data(), json.size()) == static_cast<ssize_t>(json.size());
  if (close(file) != 0 || !written) return detail::no_verdict("cannot write " + path);

  ::testing::AssertionResult result = passes_replay(subject, path, options);
  if (result) std::remove(path.c_str());
  return result;
}

/// Succeeds if attnfuzz can use a GPU, and otherwise says why not. If attnfuzz cannot run, the test fails.
inline ::testing::AssertionResult has_gpu() {
  const detail::Ran ran = detail::run_program({ATTNFUZZ_PROGRAM, "list", "--device", "cuda"});
  if (ran.exit_code == detail::kPassed) return ::testing::AssertionSuccess();
  if (ran.exit_code != detail::kNoVerdict) return detail::no_verdict(ran.output);
  return ::testing::AssertionFailure() << ran.output;
}

}  // namespace attnfuzz::gtest
