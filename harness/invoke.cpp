#include "harness/invoke.hpp"

#include <fmt/core.h>

#include <new>

#include "harness/device/device.hpp"
#include "support/error.hpp"

namespace attnfuzz {

void invoke(const char* name, const std::function<AttnfuzzStatus(AttnfuzzReason*)>& step) {
  AttnfuzzReason reason{};
  AttnfuzzStatus status = ATTNFUZZ_FAILED;
  try {
    status = step(&reason);
  } catch (const std::bad_alloc&) {
    status = ATTNFUZZ_OUT_OF_MEMORY;
  } catch (const std::exception& thrown) {
    attnfuzz_because(&reason, status, fmt::format("threw an exception: {}", thrown.what()).c_str());
  }
  if (status == ATTNFUZZ_OK) return;
  reason.text[sizeof reason.text - 1] = 0;
  const std::string detail =
      fmt::format("{}: {}", name, reason.text[0] == 0 ? "no reason given" : reason.text);
  if (status == ATTNFUZZ_OUT_OF_MEMORY) throw OutOfMemory("the subject ran out of memory in " + detail);
  throw SubjectFault{status == ATTNFUZZ_REFUSED ? Fault::refusal : Fault::error, detail};
}

}  // namespace attnfuzz
