// libFuzzer's entry points. libFuzzer ignores flags with two dashes, so `attnfuzz fuzz` can pass these:
//
//   --shared-state=FILE  Keep the counts, the last input and its failure in this SharedFuzzState.
//   --show=FILE          Print what this input decodes to, and run nothing.
//   --opening=FILE       Fuzz the subject that this file describes instead of the linked code. It needs
//                        --worker=PROGRAM, --device=NAME and --hang-seconds=N.
//   --in-process         Load that subject into this process instead of a worker.
//   --own-worker=WORD    One word of the command that starts the subject's own worker, if it has one.
//
// With the single argument `worker`, the program is a worker that can load libraries built with sanitizers.
#include <fmt/core.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>
#include <span>

#include "fuzz/shared_state.hpp"
#include "fuzz/target.hpp"
#include "harness/worker/serve.hpp"
#include "harness/worker/worker.hpp"
#include "support/text_file.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void __sanitizer_cov_8bit_counters_init(std::uint8_t* begin, std::uint8_t* end);
extern "C" void __sanitizer_cov_pcs_init(const std::uintptr_t* begin, const std::uintptr_t* end);
// NOLINTEND(bugprone-reserved-identifier)

namespace attnfuzz::fuzz {
namespace {

std::array<std::uint8_t, 1 << 14> trait_counters;

/// Registers the trait counters as coverage. libFuzzer clears and scans them for every input, so only targets
/// with traits do this. It also needs an address and flags for each counter.
void guide_by_traits() {
  static std::array<std::uintptr_t, 2 * trait_counters.size()> places;
  for (std::size_t i = 0; i < places.size(); i += 2)
    places[i] = reinterpret_cast<std::uintptr_t>(guide_by_traits);
  __sanitizer_cov_8bit_counters_init(trait_counters.data(), trait_counters.data() + trait_counters.size());
  __sanitizer_cov_pcs_init(places.data(), places.data() + places.size());
}

Target* target = nullptr;
SharedFuzzState* shared = nullptr;

using Words = std::span<char* const>;

std::optional<std::string> flag(Words words, std::string_view start) {
  for (const std::string_view word : words) {
    if (word.starts_with(start)) return std::string(word.substr(start.size()));
  }
  return std::nullopt;
}

std::unique_ptr<Target> choose_target(Words words) {
  const auto file = flag(words, "--opening=");
  if (!file) return linked_target();
  guide_by_traits();
  const auto opening = decode<Opening>(read_file(*file));
  Subject subject{.library = opening.library,
                  .index = opening.index,
                  .device = from_name<DeviceKind>(flag(words, "--device=").value()).value(),
                  .contract = parse_contract(opening.contract)};
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (auto word = flag(words.subspan(i, 1), "--own-worker=")) subject.worker.push_back(*std::move(word));
  }
  const WorkerSettings settings{{flag(words, "--worker=").value(), "worker"},
                                opening.method,
                                std::stod(flag(words, "--hang-seconds=").value())};
  return (flag(words, "--in-process") ? in_process : through_worker)(subject, settings);
}

/// Prints the kind, the subject, the text and the case, with a zero byte before and after each.
void print_shown(const Shown& shown) {
  std::fputc(0, stdout);
  for (const std::string& part :
       {target->kinds().at(shown.kind), shown.subject, shown.text, shown.c ? case_text(*shown.c) : ""})
    fmt::print("{}{}", part, '\0');
  std::fflush(stdout);
}

/// Skips the exit handlers, because libFuzzer reports a normal exit during an input as a crash.
[[noreturn]] void leave(FuzzPhase phase, int code) {
  if (shared != nullptr) shared->phase = phase;
  std::_Exit(code);
}

[[noreturn]] void give_up(const char* why) {
  std::fprintf(stderr, "attnfuzz: %s\n", why);
  if (shared != nullptr) shared->detail.set(why);
  leave(FuzzPhase::gave_up, static_cast<int>(Status::no_verdict));
}

[[noreturn]] void fail(const Failure& failure) {
  fmt::print(stderr, "attnfuzz: {}: {}\n", name_of(failure.fault), failure.detail);
  // Without `attnfuzz fuzz`, abort so that libFuzzer saves the input.
  if (shared == nullptr) std::abort();
  shared->fault = failure.fault;
  shared->call = failure.call;
  shared->detail.set(failure.detail);
  leave(FuzzPhase::failed, 1);
}

void start(Words words) {
  if (words.size() == 2 && std::string_view(words[1]) == "worker") std::_Exit(serve());
  if (const auto path = flag(words, "--shared-state=")) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    shared = map_shared_state(*path).release();
  }
  target = choose_target(words).release();
  if (const auto path = flag(words, "--show=")) {
    print_shown(target->show(read_file(*path)));
    leave(FuzzPhase::stopped, 0);
  }
  const std::vector<std::string> kinds = target->kinds();
  for (std::size_t i = 0; shared != nullptr && i < kinds.size(); ++i) shared->kinds.at(i).name.set(kinds[i]);
}

void count(const Execution& execution) {
  shared->reached += execution.reached ? 1 : 0;
  shared->tally += execution.outcome.tally;
  if (execution.outcome.failure) return;
  shared->phase = FuzzPhase::idle;
  if (execution.too_large || execution.outcome.skipped) {
    ++shared->too_large;
    return;
  }
  if (!execution.outcome.unjudged.empty()) {
    ++shared->unjudged;
    return shared->why_unjudged.set(execution.outcome.unjudged);
  }
  ++shared->kinds.at(execution.kind).passed;
  shared->tested.add(execution.tested);
  shared->unlike_vllm += execution.outcome.unlike_vllm ? 1 : 0;
  for (const Feature feature : execution.outcome.exercised.members())
    ++shared->features.at(static_cast<std::size_t>(feature));
}

void execute(std::string_view bytes) {
  if (shared != nullptr) {
    if (shared->executions >= shared->limit) leave(FuzzPhase::stopped, 0);
    shared->input.set(bytes);
    shared->phase = FuzzPhase::running;
    ++shared->executions;
  }
  const Execution execution = target->run(bytes);
  if (shared != nullptr) count(execution);
  if (execution.outcome.failure) fail(*execution.outcome.failure);
  for (const std::uint64_t trait : execution.traits) trait_counters[trait % trait_counters.size()] = 1;
}

std::size_t mutate(std::uint8_t* data, std::size_t size, std::size_t max_size, unsigned seed) {
  class Random final : public Choices {
   public:
    explicit Random(std::uint64_t state) : state_(state << 32U) {}
    std::uint64_t below(std::uint64_t bound) override { return mix_bits(++state_) % bound; }

   private:
    std::uint64_t state_;
  } random(seed);
  std::string bytes(data, data + size);
  if (!target->mutate(bytes, max_size, random)) return LLVMFuzzerMutate(data, size, max_size);
  return bytes.copy(reinterpret_cast<char*>(data), max_size);
}

}  // namespace
}  // namespace attnfuzz::fuzz

// NOLINTBEGIN(bugprone-reserved-identifier)
#pragma GCC visibility push(default)
extern "C" {

const char* __ubsan_default_options() { return "print_stacktrace=1"; }

int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  try {
    attnfuzz::fuzz::start({*argv, static_cast<std::size_t>(*argc)});
  } catch (const std::exception& error) {
    attnfuzz::fuzz::give_up(error.what());
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    attnfuzz::fuzz::execute({reinterpret_cast<const char*>(data), size});
  } catch (const attnfuzz::Error& error) {
    attnfuzz::fuzz::give_up(error.what());
  }
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                    unsigned seed) {
  return attnfuzz::fuzz::mutate(data, size, max_size, seed);
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)
