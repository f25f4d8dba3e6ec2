#include "driver/output/terminal.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "report/text.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

bool is_terminal(int file) {
  const char* kind = std::getenv("TERM");
  return isatty(file) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

bool in_colour() { return is_terminal(STDOUT_FILENO) && std::getenv("NO_COLOR") == nullptr; }

Progress::Progress(std::int64_t planned) : has_line_(is_terminal(STDERR_FILENO)), planned_(planned) {}

void Progress::update(const SubjectResult& result) {
  if (!has_line_ || (watch_.seconds() < next_ && result.failed == failed_)) return;
  next_ = watch_.seconds() + 0.1;
  failed_ = result.failed;
  const std::string done = with_commas(cases_done(result));
  show(fmt::format("{:.40}: {}{} cases, {} failed", report::printable(result.subject), done,
                   planned_ > 0 ? " of " + with_commas(planned_) : "", with_commas(failed_)));
}

void Progress::announce(const std::string& subject, const FailingCase& failing) {
  const Failure& failure = failing.failure;
  std::string kind(name_of(failure.fault));
  // Crashes are told apart by their signal or CUDA error.
  if (failure.fault == Fault::crash) kind = report::first_line(failure.detail);
  if (announced_.insert(kind).second) print(report::failure_notice(subject, failing.index, failure));
}

void Progress::announce(const std::string& subject, const Finding& finding) const {
  print(report::finding_notice(subject, finding));
}

void Progress::show(const std::string& line) const {
  if (has_line_) std::fprintf(stderr, "\r\x1b[K%s", line.c_str());
}

void Progress::print(const std::string& text) const {
  show("");
  std::fputs(text.c_str(), stderr);
}

}  // namespace attnfuzz::driver
