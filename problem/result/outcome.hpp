// The result of running one case on one subject.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "problem/feature.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz {

/// The kinds of failure. Shrinking keeps the kind.
enum class Fault {
  wrong_output,   ///< An element of the output is outside its bound, or was never written.
  wrong_lse,      ///< The same for the log-sum-exp, or for max_logits.
  changed_input,  ///< The subject wrote to an input.
  stray_write,    ///< It wrote between or beside the elements of an output.
  bits_differ,    ///< Two calls differ although its contract claims the same bits.
  refusal,        ///< It refused the arguments.
  error,          ///< It reported an error, such as a failed launch.
  crash,          ///< An illegal address, an abort or an exit.
  hang,
  wrong_split,     ///< A planner's answer breaks a rule.
  inaccurate,      ///< Within the bound, but far less accurate than an ideal kernel, or biased.
  sanitizer,       ///< compute-sanitizer reported it.
  wrong_cache,     ///< A key or value to append is not in its slot afterwards.
  excess_error,    ///< A row is within its bounds, but its error is far larger than right rounding gives.
  wrong_gradient,  ///< A gradient is outside its bound, fails the statistical test, or was never written.
  wrong_state,     ///< An element of a state that the delta rule leaves is outside its bound, or was never
                   ///< written.
};
constexpr auto names(Fault) {
  return std::array{"wrong-output", "wrong-lse",    "changed-input",  "stray-write",
                    "bits-differ",  "refusal",      "error",          "crash",
                    "hang",         "wrong-split",  "inaccurate",     "sanitizer",
                    "wrong-cache",  "excess-error", "wrong-gradient", "wrong-state"};
}

constexpr Fault fault_of(const Mismatch& mismatch) {
  if (is_gradient(mismatch.output)) return Fault::wrong_gradient;
  if (mismatch.excess) return Fault::excess_error;
  if (mismatch.output == Output::state) return Fault::wrong_state;
  return mismatch.output == Output::out ? Fault::wrong_output : Fault::wrong_lse;
}

/// Whether the fault lies in the numbers that the subject computed, so that the oracle can explain it.
constexpr bool is_numerical(Fault fault) {
  return fault == Fault::wrong_output || fault == Fault::wrong_lse || fault == Fault::excess_error ||
         fault == Fault::wrong_gradient || fault == Fault::wrong_state;
}

/// Whether one fault of a kernel could show as either kind. Wrong numbers must come from the same pass.
constexpr bool same_symptom(Fault a, Fault b) {
  return a == b ||
         (is_numerical(a) && is_numerical(b) && a != Fault::wrong_gradient && b != Fault::wrong_gradient);
}

/// Whether a failure of the kind `worse` also stands for `fault`. A mistake that breaks the bound in one case
/// shows as an excess error in another.
constexpr bool covers(Fault worse, Fault fault) {
  return worse == fault ||
         (fault == Fault::excess_error && (worse == Fault::wrong_output || worse == Fault::wrong_state));
}

/// What a script needs to check an output without attnfuzz.
struct ExpectedValue {
  std::string tensor;
  /// An index into the tensor as the subject gets it. If it lacks the last axis, it names a whole row.
  std::vector<std::int64_t> index;
  std::vector<double> exact;  ///< The element's value, or the row's.
  double bound = 0;           ///< The limit on the element's error, or on the row's RMS error.
};

struct Failure {
  Fault fault = Fault::crash;
  int call = 0;
  std::string detail;  ///< This may hold the subject's own words.
  std::optional<ExpectedValue> expected;
};

/// This ends the detail of an error that could be either a refusal or a bug in the subject.
inline constexpr std::string_view kMayBeRefusal = "; this may be meant as a refusal";

struct Outcome {
  std::optional<Failure> failure;
  Tally tally;
  /// The members of kMathFeatures that changed the answer, and all other features that the case uses.
  Features exercised;
  int compared_calls = 0;  ///< Calls whose bits were compared with an earlier call's.
  bool sampled = false;    ///< Some call was too large for all its rows to be judged.
  /// Why most of some request's output could not be judged. Empty if that happened to no request.
  std::string unjudged;

  bool unlike_vllm = false;  ///< A planner's right answer differs from vLLM's.
  /// The subject ran out of memory on a large call or a sparse buffer, or the machine had too little to
  /// start.
  bool skipped = false;
  /// Wrong results that were set aside and run again, because a compiler or an autotuner ran during the call.
  int warm_ups = 0;

  bool failed_with(Fault fault) const { return failure && failure->fault == fault; }
  /// Whether the outcome has this kind of fault. An excess error that has grown past the bound counts too.
  bool shows(Fault fault) const { return failure && covers(failure->fault, fault); }
  /// Whether the worker's process must be replaced after this outcome.
  bool ends_worker() const {
    return failed_with(Fault::crash) || failed_with(Fault::hang) || failed_with(Fault::sanitizer);
  }
  /// Whether the subject reported an error of CUDA. The runtime keeps each thread's last error, and a library
  /// that finds it there later fails a call that has nothing wrong with it.
  bool may_leave_cuda_error() const {
    return failed_with(Fault::error) &&
           std::ranges::any_of(std::array{"CUDA", "cuda"}, [&](const char* word) {
             return failure->detail.find(word) != std::string::npos;
           });
  }
};

/// Where the time of a case went. Unlike its outcome, this differs from run to run.
struct CaseCost {
  double oracle_seconds = 0;
  bool has_compiled = false;  ///< A compiler or an autotuner ran.
};

}  // namespace attnfuzz
