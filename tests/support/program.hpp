// Running the attnfuzz program as a user does, in a scratch folder.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <memory>
#include <string>

#include "support/field.hpp"

namespace attnfuzz::testing {

struct Ran {
  int code = -1;
  std::string out;
  std::string err;

  /// Standard output, parsed. The Field lives as long as this.
  Field json();
  /// The result of the first subject, and its first finding.
  Field subject() { return json().at("subjects").at(0); }
  Field finding() { return subject().at("findings").at(0); }

  std::shared_ptr<const nlohmann::json> document;
};

class ProgramTest : public ::testing::Test {
 protected:
  ProgramTest();
  ~ProgramTest() override;

  /// Runs a shell command in the scratch folder, with attnfuzz on the PATH, and the test subjects in
  /// ./subjects.
  Ran sh(const std::string& command) const;
  void write(const std::string& name, const std::string& text) const;
  bool has_gpu() const;
  /// The command must exit with 2, and say `words`.
  void expect_no_verdict(const std::string& command, const std::string& words) const;

  std::filesystem::path folder_;
};

}  // namespace attnfuzz::testing
