#include "harness/worker/worker.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <thread>

#include "harness/runner.hpp"
#include "harness/worker/huge_turn.hpp"
#include "harness/worker/machine_errors.hpp"
#include "harness/worker/profile.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz {
namespace {

/// The driver creates GPU contexts one at a time, so more processes in advance would not be ready sooner.
constexpr int kReadyAhead = 3;
constexpr double kSanitizerSlowdown = 30;
constexpr double kCompileShare = 5;  ///< A silent compiler gets this many hang timeouts.
constexpr std::int64_t kMostSanitizedWork = std::int64_t{1} << 27;
constexpr double kForever = std::numeric_limits<double>::infinity();

bool is_thin(const Case& c) {
  std::vector<CallSizes> calls = sizes_of(c);
  return calls.size() == 1 && calls[0].requests == 1 && calls[0].quantities[Quantity::q_heads] <= 2;
}

/// The extra hang timeouts that a case gets. A correct subject does far more than this work in one timeout.
double allowance(const Case& c, DeviceKind device) {
  return static_cast<double>(work_of(c)) / (device == DeviceKind::cuda ? 1e10 : 1e8);
}

std::string ask_once(const Command& command, Tag tag, std::string_view body, const std::string& doing,
                     const std::string& gpu = "") {
  Process process(command, gpu);
  std::string answer = process.ask(tag, body, doing);
  process.quit(kQuitSeconds);
  return answer;
}

}  // namespace

Worker::Worker(Subject subject, WorkerSettings settings)
    : subject_(std::move(subject)), settings_(std::move(settings)) {
  if (subject_.is_untrusted) judge_.emplace(settings_.command, contract_text(subject_.contract));
}

Worker::~Worker() {
  for (const std::unique_ptr<Process>& standby : standbys_) standby->send(Tag::quit, "");
  if (process_) process_->quit(kQuitSeconds);
}

std::unique_ptr<Process> Worker::launch() {
  const Command& command = subject_.worker.empty() ? settings_.command : subject_.worker;
  auto process =
      subject_.forks && !is_sanitized()
          ? subject_.forks->launch(settings_.gpu)
          : std::make_unique<Process>(
                is_sanitized() ? under_sanitizer(settings_.sanitizer, command) : command, settings_.gpu);
  process->cancel_with(cancelled_);
  const Opening opening{subject_.library, subject_.index, contract_text(subject_.contract), settings_.method};
  process->send(Tag::open, encode(opening));
  return process;
}

/// An interpreter's imports and a GPU's context take seconds, and shrinking a crash needs dozens of each.
/// Returns the number of standbys that this worker must keep itself.
int Worker::prepare_ahead(int count) const {
  const bool on_gpu = subject_.device == DeviceKind::cuda;
  if (count == 0 || is_sanitized()) return 0;
  if (!subject_.forks) return on_gpu ? count : 0;
  return subject_.forks->keep_ready(on_gpu ? count : 0) ? 0 : settings_.standbys;
}

void Worker::start() {
  if (process_) return;
  const Stopwatch watch;
  const int ahead = prepare_ahead(std::min(starts_++ > 0 ? kReadyAhead : 0, settings_.standbys));
  while (std::ssize(standbys_) <= ahead) standbys_.push_back(launch());
  std::unique_ptr<Process> process = std::move(standbys_.front());
  standbys_.pop_front();
  device_name_ = process->answer("loading " + subject_.library);
  process_ = std::move(process);
  add_worker_time(Activity::import, watch.seconds());
}

void Worker::stop() {
  if (subject_.device == DeviceKind::cuda && !is_sanitized()) return end_in_background(kQuitSeconds);
  const std::unique_ptr<Process> process = std::move(process_);
  if (!process) return;
  process->quit(is_sanitized() ? kStartSeconds : kQuitSeconds);
  if (const auto report = is_sanitized() ? sanitizer_report(process->take_output()) : std::nullopt) {
    throw Error("compute-sanitizer reported this too late to tell which case caused it:\n" + *report);
  }
}

/// Releasing a GPU context takes a tenth of a second, so the next process starts meanwhile.
void Worker::end_in_background(double grace) {
  if (!process_) return;
  ending_ = std::async(std::launch::async, [grace, process = std::move(process_)]() mutable {
    process->quit(grace);
    process.reset();
  });
}

std::int64_t Worker::most_work() const {
  return std::min(subject_.contract->max_work, is_sanitized() ? kMostSanitizedWork : INT64_MAX);
}

bool Worker::affords(const Case& c) const {
  const std::int64_t budget = saturating_product(
      {subject_.contract->max_work, subject_.has_default_budget && is_thin(c) ? kThinAllowance : 1});
  return work_of(c) <= std::min(budget, is_sanitized() ? kMostSanitizedWork : INT64_MAX);
}

const std::string& Worker::device_name() {
  if (device_name_.empty()) start();
  return device_name_;
}

/// The request keeps no call, until its `call` is set.
ObserveRequest Worker::request_for(const Case& c, bool confirms) const {
  ObserveRequest request{{compact_case_text(c), settings_.method}, -1};
  request.run.method.confirms = confirms;
  return request;
}

Outcome Worker::run(const Case& c, double patience) {
  return run(c, patience, request_for(c, patience >= 1));
}

Outcome Worker::observe(const Case& c, int call, Purpose purpose) {
  return run(c, 1, {request_for(c, false).run, call, purpose});
}

Outcome Worker::outcome_of(const Case& c, double patience, const ObserveRequest& request) {
  if (!judge_) return await_answer(c, patience, message_for(request)).outcome;
  // With the CPU oracle, every tensor has its image on the host.
  const RunRequest unjudged{request.run.case_text, {oracle::Precision::cpu}, true};
  CaseAnswer answer = await_answer(c, patience, {Tag::run, encode(unjudged)});
  if (answer.outcome.ends_worker())
    return {Failure{answer.outcome.failure->fault, 0, answer.outcome.failure->detail}};
  return judge_->judge(request, std::move(answer));
}

Explanation Worker::explain() {
  if (judge_) return judge_->explain();
  start();
  try {
    return decode<Explanation>(process_->ask(Tag::explain, "", "the search for a cause"));
  } catch (...) {
    process_.reset();
    throw;
  }
}

Outcome Worker::run(const Case& c, double patience, const ObserveRequest& request) {
  const HugeTurn turn(c);
  // A case that the user gave always runs, and has a single worker.
  const bool is_generated = settings_.method.is_hurried || patience < 1;
  if (is_generated && !turn.fits(subject_.device == DeviceKind::cuda ? subject_.gpu : GpuInfo{}))
    return {.skipped = true};
  start();
  try {
    Outcome outcome = outcome_of(c, patience, request);
    examine_output(outcome);
    if (outcome.failed_with(Fault::crash)) end_in_background(0);
    if (outcome.ends_worker()) process_.reset();
    if (is_generated && turn.leaves_much_behind() && request.call < 0) stop();
    return outcome;
  } catch (...) {
    process_.reset();
    throw;
  }
}

/// What the process printed may show that a failure is the machine's, or hold a sanitizer's report.
void Worker::examine_output(Outcome& outcome) {
  std::optional<Failure>& failure = outcome.failure;
  if (!failure && !is_sanitized()) return;
  // A sanitizer's reports come from another process, a moment later.
  if (is_sanitized()) std::this_thread::sleep_for(std::chrono::milliseconds(failure ? 200 : 10));
  const std::string output = process_->take_output();
  if (failure) {
    // Libraries also print such errors as mere warnings, so the output counts only if the call had no effect.
    const bool no_effect =
        failure->fault == Fault::crash || failure->detail.find("never written") != std::string::npos;
    if (const auto advice = machine_error_advice(failure->detail + '\n' + (no_effect ? output : "")))
      throw Error(*advice);
  }
  if (auto report = is_sanitized() ? sanitizer_report(output) : std::nullopt) {
    failure = Failure{Fault::sanitizer, failure ? failure->call : 0, *std::move(report)};
  } else if (outcome.failed_with(Fault::crash)) {
    failure->detail += reason_in_output(output);
  }
}

double Worker::time_limit(const Case& c, double patience) const {
  double seconds = patience * settings_.hang_seconds * (1 + allowance(c, subject_.device));
  if (subject_.contract->compiles()) {
    const double compiling = 2 * *subject_.slowest;
    seconds += patience < 1 ? compiling : std::max(compiling, kCompileShare * settings_.hang_seconds);
  }
  return seconds * (is_sanitized() ? kSanitizerSlowdown : 1);
}

CaseAnswer Worker::await_answer(const Case& c, double patience, const Message& request) {
  const double limit = time_limit(c, patience);
  const bool small = allowance(c, subject_.device) < 0.1;
  if (!is_sanitized()) process_->take_output();
  process_->send(request.tag, request.body);
  int call = kInHarness;
  int last_call = kInHarness;
  const Stopwatch whole;
  double in_subject = 0;
  for (;;) {
    const Stopwatch watch;
    const Process::Reply reply = process_->receive(call != kInHarness ? limit
                                                   : judge_           ? limit + kStartSeconds
                                                                      : kForever);
    if (reply.message && small && call != kInHarness)
      *subject_.slowest = std::max<double>(*subject_.slowest, watch.seconds());
    if (call != kInHarness) in_subject += watch.seconds();
    if (reply.message && reply.message->tag == Tag::answer) {
      auto answer = decode<CaseAnswer>(reply.message->body);
      const CaseCost& cost = answer.cost;
      add_worker_time(cost.has_compiled ? Activity::compilation : Activity::kernel, in_subject);
      add_worker_time(Activity::oracle, cost.oracle_seconds);
      add_worker_time(Activity::rest, whole.seconds() - in_subject - cost.oracle_seconds);
      return answer;
    }
    if (reply.message && reply.message->tag == Tag::error) fail_with_advice(reply.message->body);
    if (reply.message) {
      call = std::stoi(reply.message->body);
      last_call = std::max(last_call, call);
      continue;
    }
    add_worker_time(Activity::kernel, in_subject);
    if (reply.silence == Process::Silence::timed_out) {
      return {{Failure{Fault::hang, call, fmt::format("no answer within {:.3g} s", limit)}}};
    }
    if (process_->was_killed())
      throw Error("the worker was killed from outside, most likely because the machine ran out of memory");
    // The process here is compute-sanitizer itself, which the subject does not signal.
    if (is_sanitized() && process_->was_told_to_end())
      throw Error("compute-sanitizer was sent " + process_->ending() + " from outside; run it again");
    const std::string how = process_->ending();
    if (call == kInHarness) {
      const std::string ending = how + reason_in_output(process_->take_output());
      if (last_call == kInHarness) throw Error("the worker died outside the subject's code, with " + ending);
      throw DiedAfterSubject(
          "the worker died outside the subject's code (whose stray writes could be the reason), with " +
          ending);
    }
    return {{Failure{Fault::crash, call, how}}};
  }
}

std::vector<Listing> list_library(const Command& command, const std::string& library) {
  return decode<std::vector<Listing>>(ask_once(command, Tag::list, library, "loading " + library));
}

GpuInfo probe_gpu(const Command& command, const std::string& gpu) {
  return decode<GpuInfo>(ask_once(command, Tag::probe, "", "wanted the GPU", gpu));
}

}  // namespace attnfuzz
