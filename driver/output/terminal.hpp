// What the terminal shows while a run goes on.
#pragma once

#include <set>
#include <string>

#include "driver/triage/finding.hpp"
#include "problem/result/result.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::driver {

/// Whether standard output is a terminal that should get colours.
bool in_colour();

/// Writes notices of failures to standard error. If that is a terminal, it also keeps a progress line there.
class Progress {
 public:
  explicit Progress(std::int64_t planned);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { show(""); }

  void update(const SubjectResult& result);

  /// Says that a case is about to be shrunk, unless it has said so for the same kind of failure.
  void announce(const std::string& subject, const FailingCase& failing);
  void announce(const std::string& subject, const Finding& finding) const;

 private:
  void show(const std::string& line) const;
  void print(const std::string& text) const;

  bool has_line_;
  std::int64_t planned_;
  std::int64_t failed_ = 0;
  Stopwatch watch_;
  double next_ = 0;
  std::set<std::string> announced_;
};

}  // namespace attnfuzz::driver
