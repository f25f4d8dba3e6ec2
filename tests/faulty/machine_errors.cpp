// Subjects that stand in for a faulty machine, an autotuner, or a kernel that ends its own process.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "tests/faulty/faulty.hpp"

namespace attnfuzz::faulty {
namespace {

bool tuned = false;

const char* words() { return std::getenv("WORDS"); }

template <AttnfuzzStatus kStatus>
AttnfuzzStatus says(void* /*state*/, const AttnfuzzCall* /*call*/, AttnfuzzReason* reason) {
  return attnfuzz_because(reason, kStatus, words());
}

AttnfuzzStatus prints(void* /*state*/, const AttnfuzzCall* /*call*/, AttnfuzzReason* /*reason*/) {
  std::puts(words());
  return ATTNFUZZ_OK;
}

AttnfuzzStatus prints_and_aborts(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  prints(state, call, reason);
  std::abort();
}

AttnfuzzStatus warns_and_fails(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  prints(state, call, reason);
  return attnfuzz_because(reason, ATTNFUZZ_FAILED, "the tile is too large");
}

/// In each process, the first call writes nothing.
template <bool kTunes>
AttnfuzzStatus cold_at_first(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  static bool cold = true;
  if (!std::exchange(cold, false)) return right(state, call, reason);
  tuned = kTunes;
  return ATTNFUZZ_OK;
}

/// The first call tunes and is right. The second writes nothing.
AttnfuzzStatus wrong_after_tuning(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  static int calls = 0;
  tuned = tuned || calls == 0;
  return ++calls == 2 ? ATTNFUZZ_OK : right(state, call, reason);
}

AttnfuzzStatus terminates_itself(void* /*state*/, const AttnfuzzCall* /*call*/, AttnfuzzReason* /*reason*/) {
  kill(getpid(), SIGTERM);
  for (;;) pause();
}

AttnfuzzStatus waits(void* /*state*/, const AttnfuzzCall* /*call*/, AttnfuzzReason* /*reason*/) {
  std::ofstream("waiting", std::ios::app) << getpid() << '\n';
  for (;;) pause();
}

/// Its child returns to the harness with an error.
AttnfuzzStatus forks(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  const pid_t child = fork();
  if (child == 0) return ATTNFUZZ_FAILED;
  waitpid(child, nullptr, 0);
  return right(state, call, reason);
}

/// A causal call writes nothing while the file `race` is there, and removes it. The next call waits.
AttnfuzzStatus fails_then_waits(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  if (access("race", F_OK) != 0 && access("waiting", F_OK) != 0) return waits(state, call, reason);
  return call->causal != 0 && unlink("race") == 0 ? ATTNFUZZ_OK : right(state, call, reason);
}

/// The first directed case, which is causal, waits. Any other writes nothing, and the second of them says so.
AttnfuzzStatus fails_ahead(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  static int calls = 0;
  if (call->causal != 0) return waits(state, call, reason);
  if (++calls == 2) std::ofstream("ahead") << "1\n";
  return ATTNFUZZ_OK;
}

}  // namespace
}  // namespace attnfuzz::faulty

int attnfuzz_has_tuned() { return std::exchange(attnfuzz::faulty::tuned, false) ? 1 : 0; }

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::faulty;
  constexpr const char* kCompiles =
      R"({"dtypes": ["bf16"], "head_dims": [32], "features": [], "cases_per_configuration": 4})";
  constexpr const char* kSlow =
      R"({"dtypes": ["bf16"], "head_dims": [32], "features": [], "max_work": 200000})";
  static const std::vector<AttnfuzzSubject> all{named("fails", says<ATTNFUZZ_FAILED>),
                                                with_contract("{}", named("refuses", says<ATTNFUZZ_REFUSED>)),
                                                named("prints", prints),
                                                named("aborts", prints_and_aborts),
                                                named("tunes", cold_at_first<true>),
                                                with_contract(kCompiles, named("cold", cold_at_first<false>)),
                                                named("wrong_after_tuning", wrong_after_tuning),
                                                named("terminates_itself", terminates_itself),
                                                named("waits", waits),
                                                named("forks", forks),
                                                named("warns_and_fails", warns_and_fails),
                                                with_contract(kSlow, named("slow", right)),
                                                named("fails_then_waits", fails_then_waits),
                                                named("fails_ahead", fails_ahead)};
  return index < all.size() ? &all[index] : nullptr;
}
