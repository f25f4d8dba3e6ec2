#include "report/junit.hpp"

#include <fmt/format.h>

#include "report/text.hpp"

namespace attnfuzz::report {
namespace {

class Suite {
 public:
  explicit Suite(const std::string& name) : name_(markup_text(name)) {}

  void pass(const std::string& test) { add(test, "/>\n"); }
  void skip(const std::string& test, const std::string& why) { add_with(test, "skipped", why, "", skipped_); }
  void fail(const std::string& test, const std::string& why, const std::string& body) {
    add_with(test, "failure", why, body, failures_);
  }
  void give_up(const std::string& why) { add_with("verdict", "error", why, "", errors_); }

  void say(const std::string& text) {
    body_ += fmt::format("    <system-out>{}</system-out>\n", markup_text(text));
  }

  std::string xml(double seconds) const {
    return fmt::format(
        "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\" "
        "time=\"{:.3f}\">\n{}  </testsuite>\n",
        name_, tests_, failures_, errors_, skipped_, seconds, body_);
  }

 private:
  void add(const std::string& test, const std::string& rest) {
    ++tests_;
    body_ += fmt::format(R"(    <testcase classname="{}" name="{}"{})", name_, markup_text(test), rest);
  }
  void add_with(const std::string& test, const char* element, const std::string& why, const std::string& body,
                int& count) {
    ++count;
    add(test, fmt::format(">\n      <{0} message=\"{1}\">{2}</{0}>\n    </testcase>\n", element,
                          markup_text(why), markup_text(body)));
  }

  std::string name_;
  std::string body_;
  int tests_ = 0;
  int failures_ = 0;
  int errors_ = 0;
  int skipped_ = 0;
};

std::string subject_xml(const SubjectResult& result) {
  Suite suite(result.device.empty() ? result.subject : result.subject + " on " + result.device);
  for (const PropertyCount& count : result.properties) {
    // A property with failures is represented by its findings, below.
    if (count.cases == 0) suite.skip(count.name, "no case was run");
    if (count.cases > 0 && count.failed == 0) suite.pass(count.name);
  }
  const auto name_of_test = [](const Finding& finding) {
    return fmt::format("{}: {}", finding.property, finding.file);
  };
  for (const Finding& finding : result.findings) {
    const std::string cause = first_cause(finding);
    suite.fail(name_of_test(finding), finding.failure.detail + (cause.empty() ? "" : "; cause: " + cause),
               finding_text(result.subject, finding, false) + '\n' + case_excerpt(finding));
  }
  for (const Finding& finding : result.outside_findings)
    suite.skip(name_of_test(finding), finding.contract_hint + "; " + finding.failure.detail);
  for (const KnownCount& known : result.known) suite.skip("known: " + known.reason, known_text(known));
  if (const std::string why = trouble_of(result); !why.empty()) suite.give_up(why);
  if (!result.remarks.empty()) suite.say(fmt::format("{}", fmt::join(result.remarks, "\n")));
  return suite.xml(result.seconds);
}

}  // namespace

std::string result_junit(const Result& result) {
  std::string xml = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attnfuzz\">\n";
  for (const SubjectResult& subject : result.subjects) xml += subject_xml(subject);
  if (!result.trouble.empty()) {
    Suite whole("attnfuzz");
    whole.give_up(result.trouble);
    xml += whole.xml(0);
  }
  return xml + "</testsuites>\n";
}

}  // namespace attnfuzz::report
