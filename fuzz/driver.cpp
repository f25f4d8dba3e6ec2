// libFuzzer's entry points. It leaves flags with two dashes alone, and `attnfuzz fuzz` passes these:
//
//   --board=FILE     count, and leave the last input and its failure, in this SharedFuzzState
//   --show=FILE      print what the input stands for, and run nothing
//   --opening=FILE   run this subject instead, with --worker=PROGRAM, --device=NAME and --hang-seconds=N
//   --in-process     and load it into this process
//   --own-worker=W   once for each word of the command that starts its worker, if it has one of its own
//
// With the one word `worker`, the program is a worker that can load libraries built with sanitizers.
#include "fuzz/driver.hpp"

#include <fmt/core.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>
#include <span>

#include "fuzz/shared_state.hpp"
#include "fuzz/target.hpp"
#include "harness/worker/serve.hpp"
#include "harness/worker/worker.hpp"
#include "problem/case.hpp"
#include "support/text_file.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void __sanitizer_cov_8bit_counters_init(std::uint8_t* begin, std::uint8_t* end);
extern "C" void __sanitizer_cov_pcs_init(const std::uintptr_t* begin, const std::uintptr_t* end);
// NOLINTEND(bugprone-reserved-identifier)

namespace attnfuzz::fuzz {
namespace {

constexpr int kNoVerdict = 2;

std::array<std::uint8_t, 1 << 14> trait_counters;

/// libFuzzer then takes them as coverage. It clears and scans them for each input, which a target without
/// traits is spared. It wants an address and flags for each counter.
void guide_by_traits() {
  static std::array<std::uintptr_t, 2 * trait_counters.size()> places;
  for (std::size_t i = 0; i < places.size(); i += 2)
    places[i] = reinterpret_cast<std::uintptr_t>(guide_by_traits);
  __sanitizer_cov_8bit_counters_init(trait_counters.data(), trait_counters.data() + trait_counters.size());
  __sanitizer_cov_pcs_init(places.data(), places.data() + places.size());
}

Target* target = nullptr;
SharedFuzzState* board = nullptr;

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
  const Opening opening = decode<Opening>(read_file(*file));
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

/// Four parts, with a zero byte before and after each: the kind, the subject, the text and the case.
void print_shown(const Shown& shown) {
  std::fputc(0, stdout);
  for (const std::string& part :
       {target->kinds().at(shown.kind), shown.subject, shown.text, shown.c ? case_text(*shown.c) : ""})
    fmt::print("{}{}", part, '\0');
  std::fflush(stdout);
}

/// Without running handlers, since libFuzzer takes an exit during an input for a crash.
[[noreturn]] void leave(SharedFuzzState::State state, int code) {
  if (board != nullptr) board->state = state;
  std::_Exit(code);
}

[[noreturn]] void give_up(const char* why) {
  std::fprintf(stderr, "attnfuzz: %s\n", why);
  if (board != nullptr) board->detail.set(why);
  leave(SharedFuzzState::State::in_trouble, kNoVerdict);
}

[[noreturn]] void fail(const Failure& failure) {
  fmt::print(stderr, "attnfuzz: {}: {}\n", name_of(failure.fault), failure.detail);
  // On its own, libFuzzer saves the input when the target aborts.
  if (board == nullptr) std::abort();
  board->fault = failure.fault;
  board->call = failure.call;
  board->detail.set(failure.detail);
  leave(SharedFuzzState::State::failed, 1);
}

void start(Words words) {
  if (words.size() == 2 && std::string_view(words[1]) == "worker") std::_Exit(serve());
  if (const auto path = flag(words, "--board=")) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    board = map_board(*path).release();
  }
  target = choose_target(words).release();
  if (const auto path = flag(words, "--show=")) {
    print_shown(target->show(read_file(*path)));
    leave(SharedFuzzState::State::stopped, 0);
  }
  const std::vector<std::string> kinds = target->kinds();
  for (std::size_t i = 0; board != nullptr && i < kinds.size(); ++i) board->kinds.at(i).name.set(kinds[i]);
}

void count(const Execution& trial) {
  board->reached += trial.reached ? 1 : 0;
  board->tally += trial.outcome.tally;
  if (trial.outcome.failure) return;
  board->state = SharedFuzzState::State::idle;
  if (trial.too_large || trial.outcome.skipped) {
    ++board->too_large;
    return;
  }
  if (!trial.outcome.unjudged.empty()) {
    ++board->unjudged;
    return board->why_unjudged.set(trial.outcome.unjudged);
  }
  ++board->kinds.at(trial.kind).passed;
  board->tested.add(trial.tested);
  board->unlike_vllm += trial.outcome.unlike_vllm ? 1 : 0;
  for (const Feature feature : trial.outcome.exercised.members())
    ++board->features.at(static_cast<std::size_t>(feature));
}

void execute(std::string_view bytes) {
  if (board != nullptr) {
    if (board->executions >= board->limit) leave(SharedFuzzState::State::stopped, 0);
    board->input.set(bytes);
    board->state = SharedFuzzState::State::running;
    ++board->executions;
  }
  const Execution trial = target->run(bytes);
  if (board != nullptr) count(trial);
  if (trial.outcome.failure) fail(*trial.outcome.failure);
  for (const std::uint64_t trait : trial.traits) trait_counters[trait % trait_counters.size()] = 1;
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
