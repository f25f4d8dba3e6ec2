#include "driver/subjects/python_subjects.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "driver/subjects/find_subjects.hpp"
#include "report/text.hpp"

namespace attnfuzz::driver {
namespace {

bool is_module_name(const std::string& text) {
  const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c >= 0x80; };
  return !text.empty() && text.front() != '.' && !text.ends_with(".so") && std::ranges::all_of(text, fits);
}

std::vector<std::string> calling_words(const Calling& calling) {
  std::vector<std::string> words;
  if (!calling.layout.empty()) words.push_back("--layout=" + calling.layout);
  for (const std::string& pair : calling.bound) words.push_back("--bind=" + pair);
  for (const std::string& pair : calling.set) words.push_back("--set=" + pair);
  return words;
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

std::string calling_flags(const Calling& calling) {
  std::string flags;
  for (const std::string& word : calling_words(calling)) flags += " " + report::shell_word(word);
  return calling.backward ? flags + " --backward" : flags;
}

Command python_worker(const Options& options, const Calling& calling, bool has_gpu) {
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
  Command command{python, start, lacking ? "none" : std::string(name_of(options.device))};
  for (std::string& word : calling_words(calling)) command.push_back(std::move(word));
  if (options.untrusted) command.emplace_back("--untrusted");
  return command;
}

}  // namespace attnfuzz::driver
