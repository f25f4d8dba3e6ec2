#include "driver/subjects/python_subjects.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "driver/subjects/find_subjects.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::driver {
namespace {

bool is_module_name(const std::string& text) {
  const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c >= 0x80; };
  return !text.empty() && text.front() != '.' && !text.ends_with(".so") && std::ranges::all_of(text, fits);
}

}  // namespace

std::optional<std::string> python_target(const std::string& word) {
  for (const ReadySubject& ready : kReadySubjects) {
    if (word == ready.name) return ready.target;
  }
  const std::size_t colon = word.rfind(':');
  const std::string source = word.substr(0, colon);
  std::error_code ignored;
  const bool module = colon != std::string::npos && is_module_name(source) &&
                      !std::filesystem::is_regular_file(source, ignored);
  if (module || source.ends_with(".py") || word.ends_with(".py") || word.ends_with(".pkl")) return word;
  return std::nullopt;
}

Command python_worker(const Options& options, bool has_gpu) {
  // In a wheel, the package folder is the installation's prefix. In other builds it is below the prefix.
  std::string start = installed_path("_start.py");
  if (!is_there(start)) start = installed_path("python/attnfuzz/_start.py");
  if (!is_there(start)) {
    throw Error(
        "this build cannot run Python subjects; install attnfuzz with pip, or configure it with "
        "-DATTNFUZZ_PYTHON=ON");
  }
  const char* from_environment = std::getenv("ATTNFUZZ_PYTHON");
  const std::string python = !options.python.empty()       ? options.python
                             : from_environment != nullptr ? from_environment
                                                           : "python3";
  const bool lacking = options.device == DeviceChoice::automatic && !has_gpu;
  return {python, start, lacking ? "none" : std::string(name_of(options.device))};
}

std::optional<std::string> standalone_script(const Subject& subject, const Finding& finding) {
  const Failure& failure = finding.failure;
  const Case& c = finding.smallest;
  if (!subject.forks || failure.fault == Fault::inaccurate || c.empty()) return std::nullopt;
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
  return subject.forks->launch("")->ask(Tag::script, pretty(request), "writing a script");
}

}  // namespace attnfuzz::driver
