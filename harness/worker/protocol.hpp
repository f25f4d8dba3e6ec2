// What a parent and its worker tell each other. Both are always the same release, so this has no version.
#pragma once

#include <string>

#include "harness/worker/channel.hpp"
#include "oracle/method.hpp"
#include "problem/result/stream.hpp"

namespace attnfuzz {

enum class DeviceKind { cpu, cuda };
constexpr auto names(DeviceKind) { return std::array{"cpu", "cuda"}; }

/// One subject of a library.
struct Listing {
  std::string name;
  std::string summary;
  DeviceKind device = DeviceKind::cpu;
  std::string contract;    ///< This is the text as the subject wrote it.
  bool amendable = false;  ///< attnfuzz guessed the contract, so a contract file only amends it.
  Untested untested;
  /// The contract's max_work is attnfuzz's own guess for a slow device, and no limit of the subject's.
  bool has_default_budget = false;
};

/// The first GPU that a worker sees.
struct GpuInfo {
  std::string name;
  std::int64_t bytes = 0;
  int visible = 0;  ///< The number of GPUs that it sees in all.
};

struct Opening {
  std::string library;  ///< It is empty for a worker that only judges images.
  int index = 0;
  std::string contract;  ///< The contract against which the subject is tested.
  oracle::Method method;
};

struct RunRequest {
  std::string case_text;
  oracle::Method method;
  bool saves_images = false;        ///< The worker judges nothing, and answers with what the subject left.
  std::vector<std::string> images;  ///< A worker without a subject judges these.
};

struct ObserveRequest {
  RunRequest run;
  int call = 0;
  Purpose purpose = Purpose::failing;
};

struct CaseAnswer {
  Outcome outcome;
  CaseCost cost;
  std::vector<std::string> images;
};

namespace oracle {
ATTNFUZZ_STREAMED(Method, precision, threads, is_hurried, confirms, judges)
}  // namespace oracle

ATTNFUZZ_STREAMED(CaseCost, oracle_seconds, has_compiled)
ATTNFUZZ_STREAMED(CaseAnswer, outcome, cost, images)
ATTNFUZZ_STREAMED(Listing, name, summary, device, contract, amendable, untested, has_default_budget)
ATTNFUZZ_STREAMED(GpuInfo, name, bytes, visible)
ATTNFUZZ_STREAMED(Opening, library, index, contract, method)
ATTNFUZZ_STREAMED(RunRequest, case_text, method, saves_images, images)
ATTNFUZZ_STREAMED(ObserveRequest, run, call, purpose)

/// A request with a negative `call` is a plain run, of which the worker keeps nothing.
inline Message message_for(const ObserveRequest& request) {
  return request.call < 0 ? Message{Tag::run, encode(request.run)} : Message{Tag::observe, encode(request)};
}

}  // namespace attnfuzz
