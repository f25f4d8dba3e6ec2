#include "driver/output/scripts.hpp"

#include <fmt/core.h>

#include "support/error.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::driver {
namespace {

Json request_for(const Subject& subject, const Finding& finding) {
  const Failure& failure = finding.failure;
  const Case& c = finding.smallest;
  Json request{{"target", subject.library},
               {"on_gpu", subject.device == DeviceKind::cuda},
               {"contract", contract_text(subject.contract)},
               {"case", case_text(c)},
               {"about", subject.label + ": " + describe(c).at(failure.call)},
               {"fault", json_of(failure.fault)},
               {"call", failure.call},
               {"detail", failure.detail}};
  if (const auto& expected = failure.expected) {
    // These go as text, because JSON has no infinity.
    const auto text = [](double value) { return fmt::format("{}", value); };
    Json& check = request["expected"] = {
        {"tensor", expected->tensor}, {"index", expected->index}, {"bound", text(expected->bound)}};
    for (const double value : expected->exact) check["exact"].push_back(text(value));
  }
  request["may_run"] = failure.fault != Fault::hang && failure.fault != Fault::sanitizer;
  return request;
}

/// The script that rebuilds a case exactly computes each element in plain Python, at about a million in 3 s.
bool is_quick_to_rebuild(const Case& c) {
  constexpr std::int64_t kMostElements = std::int64_t{1} << 21;
  std::int64_t elements = 0;
  for (CallSizes& sizes : sizes_of(c)) {
    for (const auto& [rows, keys] : sizes.lengths) {
      elements += (std::int64_t{rows} * sizes.quantities[Quantity::q_heads] +
                   std::int64_t{2} * keys.value_or(0) * sizes.quantities[Quantity::kv_heads]) *
                  sizes.quantities[Quantity::head_dim];
    }
  }
  return elements <= kMostElements;
}

/// One process writes the scripts and runs them, for as long as it lives.
class ScriptWorker {
 public:
  explicit ScriptWorker(const Subject& subject) : subject_(subject) {}

  /// Returns null if the process died.
  Json ask(const Json& request) {
    if (!process_) process_ = subject_.forks->launch("");
    try {
      return Json::parse(process_->ask(Tag::script, pretty(request), "writing a script"));
    } catch (const Error&) {
      const bool has_died = process_->has_died();
      process_.reset();
      if (!has_died) throw;
      return nullptr;
    }
  }

 private:
  const Subject& subject_;
  std::unique_ptr<Process> process_;
};

Script written_script(const Subject& subject, const Finding& finding, Json request) {
  const Fault fault = finding.failure.fault;
  bool may_run = request["may_run"].get<bool>();
  ScriptWorker worker(subject);
  Json written = worker.ask(request);
  // Writing a short script runs the subject on other values, on which it may crash.
  request["may_run"] = false;
  if (written.is_null()) written = worker.ask(request);
  if (written.is_null()) throw Error("the worker died while it wrote a script");

  Script script{.versions = written["versions"].get<std::vector<std::string>>()};
  for (const Json& text : written["scripts"]) {
    request["script"] = script.text = text.get<std::string>();
    if (&text == &written["scripts"].back()) may_run = may_run && is_quick_to_rebuild(finding.smallest);
    script.has_run = may_run;
    const Json shown = may_run ? worker.ask(request) : Json(false);
    script.shows_fault = shown.is_null() ? fault == Fault::crash : shown.get<bool>();
    if (script.shows_fault) break;
  }
  script.text.insert(
      0, script.shows_fault ? "# attnfuzz wrote this script and ran it once. It shows this fault:\n"
         : may_run ? "# attnfuzz wrote this script for the fault below, but the fault did not show when it "
                     "ran it once.\n"
                   : "# attnfuzz wrote this script for the fault below, and did not run it.\n");
  return script;
}

}  // namespace

std::optional<Script> Scripts::of(const Finding& finding) {
  // The subject's own process writes the script, so an untrusted one could put anything there.
  if (!subject_.forks || subject_.is_untrusted || finding.failure.fault == Fault::inaccurate ||
      finding.smallest.empty())
    return std::nullopt;
  const Json request = request_for(subject_, finding);
  std::unique_lock lock(mutex_);
  std::shared_future<Script>& script = by_request_[pretty(request)];
  if (!script.valid())
    script = std::async(std::launch::deferred, written_script, std::cref(subject_), finding, request);
  const std::shared_future<Script> own = script;
  lock.unlock();
  return own.get();
}

}  // namespace attnfuzz::driver
