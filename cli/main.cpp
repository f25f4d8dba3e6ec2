#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <span>

#include "cli/command_line.hpp"
#include "driver/fuzz/program.hpp"
#include "driver/output/report_files.hpp"
#include "driver/shards/journal.hpp"
#include "harness/worker/interrupt.hpp"
#include "harness/worker/serve.hpp"
#include "report/json.hpp"
#include "report/text.hpp"

namespace attnfuzz::driver {
namespace {

void settle_random_seed(Options& options) {
  if (options.shards > 1) {
    throw Error(
        fmt::format("all shards need the same seed, so --seed random cannot go with --shard; give each "
                    "of them one number, such as --seed {}",
                    options.seed));
  }
  options.seed = Journal::seed_to_resume(options).value_or(options.seed);
}

int run_command(int argc, char** argv, Options& options) {
  if (fcntl(STDOUT_FILENO, F_GETFD) < 0) throw Error("cannot write to standard output, which is closed");
  const CommandFunction command = parse_command_line(argc, argv, options);
  if (command == nullptr) return 0;
  if (options.untrusted && command == check && !options.seed_is_set) {
    options.seed = std::random_device()();
    options.seed_is_random = true;
  }
  if (options.seed_is_random) settle_random_seed(options);
  // These two commands never check for an interrupt, so a signal must end them at once.
  if (command != judge && command != join_shards) catch_interrupts();
  options.worker = sanitized_worker(options);
  return command(options);
}

int give_up(const Options& options, std::span<char*> words, const std::string& why) {
  std::fputs(("attnfuzz: " + report::printable(why) + "\n").c_str(), stderr);
  if (options.json) std::fputs(report::result_json({.trouble = why}).c_str(), stdout);
  try {
    withdraw_reports({words.begin() + 1, words.end()}, why);
  } catch (const std::exception& error) {
    std::fputs(("attnfuzz: " + report::printable(error.what()) + "\n").c_str(), stderr);
  }
  return kNoVerdict;
}

}  // namespace
}  // namespace attnfuzz::driver

// NOLINTNEXTLINE(bugprone-exception-escape): only printing the last message can throw.
int main(int argc, char** argv) {
  using namespace attnfuzz;
  // A wrapper such as ./run says how it was called, so that printed commands work when pasted.
  const char* wrapper = std::getenv("ATTNFUZZ_COMMAND");
  driver::Options options{.program = report::shell_word(wrapper != nullptr ? wrapper : argv[0])};
  const std::span words(argv, argc);
  try {
    if (argc == 2 && std::string_view(argv[1]) == "worker") return serve();
    const int code = driver::run_command(argc, argv, options);
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return code;
    // The user did not get the report, so the exit code must not claim a verdict.
    std::fputs("attnfuzz: cannot write to standard output\n", stderr);
    return driver::kNoVerdict;
  } catch (const Interrupted&) {
    return driver::give_up(options, words, "interrupted");
  } catch (const std::bad_alloc&) {
    return driver::give_up(options, words, "out of memory");
  } catch (const std::exception& error) {
    return driver::give_up(options, words, error.what());
  }
}
