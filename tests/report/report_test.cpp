// Every kind of report, of a result whose names and messages try to be markup.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "report/html.hpp"
#include "report/json.hpp"
#include "report/junit.hpp"
#include "report/markdown.hpp"
#include "report/text.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::report {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;

const std::string kHostile =
    R"(</title></dd></svg><script>document.title='run'</script><img src=x>"'&amp;``` ]]>)";

Result hostile_result() {
  Explanation explanation{
      .causes = {{{{"window_left", Departure::Fit{16, 16, INFINITY}}}, "the window is too wide"},
                 {{{"other"}}, kHostile}},
      .where = {"in head 1"},
      .keys = {"row 2, head 1 also sees key 0"},
      .by_head = {{"head 0", "head 1"},
                  {"row 0", "row 1", "row 2", "row 3", kHostile},
                  "rows 0 to 4",
                  {0, 0.7F, 1, ErrorMap::kNotJudged, 0, 0, 0, 1.5F, 11, INFINITY}},
      .weights = Weights{kHostile, WeightSource::probed, 0, {0, 0.5F, 0.5F}, {0.25F, 1, NAN}}};
  Finding finding{.property = "matches-oracle",
                  .failure = {Fault::wrong_output, 0, kHostile + "\x1b[2J\xff"},
                  .file = kHostile,
                  .replay = "attnfuzz judge " + shell_word(kHostile),
                  .script = "repro.py",
                  .recorded_call = "1 request",
                  .explanation = std::move(explanation),
                  .passes_without = {Feature::window}};
  SubjectResult subject{.subject = kHostile,
                        .device = kHostile,
                        .failed = 1,
                        .properties = {{"matches-oracle", 1, 1}},
                        .features = {{Feature::causal, 3}, {Feature::sinks, 0}},
                        .findings = {finding, finding},
                        .known = {{kHostile}},
                        .remarks = {kHostile},
                        .trouble = kHostile};
  return {.command = "judge", .oracle = "fp64", .subjects = {subject}, .trouble = kHostile};
}

TEST(Report, TheTerminalShowsTheCauseAndAMap) {
  const std::string text = finding_text("mine", hostile_result().subjects[0].findings[0], false);
  EXPECT_THAT(
      text,
      HasSubstr(
          "\n  cause   the window is too wide. If that is assumed, the whole output matches.\n  or      "));
  EXPECT_THAT(text, HasSubstr("\n  keys    row 2, head 1 also sees key 0\n  where   in head 1\n"
                              "  needs   window: the case passes without it\n"
                              "  map     rows 0 to 4\n          head 0  ...?.\n          head 1  ..x##\n"));
  EXPECT_THAT(text, HasSubstr("\n  script  repro.py\n  replay  attnfuzz judge "));
}

TEST(Report, WhatDoesNotFitIsNeverCalledACause) {
  Result result = hostile_result();
  result.subjects[0].findings.resize(1);
  Explanation& explanation = *result.subjects[0].findings[0].explanation;
  explanation.nearest = explanation.causes[0];
  explanation.causes.clear();
  EXPECT_THAT(subject_text(result.subjects[0], false), HasSubstr("\n  nearest the window is too wide\n"));
  for (const auto render : {result_junit, result_markdown, result_html})
    EXPECT_THAT(render(result), Not(::testing::ContainsRegex("[ >*][Cc]ause[:<]|  cause  ")));
}

TEST(Report, EveryFormHasTheCauseAndKeepsWordsAsText) {
  const Result result = hostile_result();
  EXPECT_THAT(result_junit(result), HasSubstr("; cause: the window is too wide\">"));
  EXPECT_THAT(result_junit(result), Not(::testing::ContainsRegex("<script|<img|]]>|\x1b")));
  const std::string markdown = result_markdown(result);
  EXPECT_THAT(markdown, HasSubstr("**Cause:** `the window is too wide`\n\n````text\n"));
  // The hostile text has three backticks, so only four or more can enclose it.
  std::string outside_code;
  for (std::size_t at = 0;;) {
    const std::size_t open = markdown.find("````", at);
    outside_code += markdown.substr(at, open - at);
    if (open == std::string::npos) break;
    const std::size_t close = markdown.find("````", open + 4);
    ASSERT_NE(close, std::string::npos);
    at = close + 4;
  }
  EXPECT_THAT(markdown, HasSubstr("<script>"));
  EXPECT_THAT(outside_code, Not(::testing::ContainsRegex("<script|<img")));

  const auto json = nlohmann::json::parse(result_json(result))["subjects"][0]["findings"][0]["explanation"];
  EXPECT_EQ(json["causes"][0]["departures"].dump(),
            R"([{"high":null,"low":16.0,"name":"window_left","value":16.0}])");
  EXPECT_EQ(json["causes"][1]["text"], kHostile);
  EXPECT_EQ(json["by_head"]["lines"]["head 1"], "..x##");
  EXPECT_EQ(json["weights"]["actual"].dump(), "[0.25,1.0,null]");
}

TEST(Report, EveryFormShowsAnExcessErrorWithoutMaps) {
  const Finding finding{.property = "matches-oracle",
                        .failure = {Fault::excess_error, 0, "row 0, head 0: the RMS error is large"},
                        .recorded_call = "1 request",
                        .explanation = Explanation{.where = {"in row 0"}}};
  const Result result{.command = "judge", .subjects = {{.subject = "x", .failed = 1, .findings = {finding}}}};
  EXPECT_THAT(subject_text(result.subjects[0], false), HasSubstr("\n  excess  row 0, head 0"));
  for (const auto render : {result_junit, result_markdown, result_html, result_json}) {
    EXPECT_THAT(render(result), HasSubstr("the RMS error is large"));
    EXPECT_THAT(render(result), Not(HasSubstr("over 10")));
  }
}

class Page : public ::testing::Test {
 protected:
  Page() { prepare_folder(folder_); }
  ~Page() override { fs::remove_all(folder_); }

  const fs::path folder_ = fs::path(::testing::TempDir()) / fmt::format("attnfuzz-page-{}", getpid());
};

TEST_F(Page, ReplacesOnlyItsOwnUneditedFile) {
  const fs::path first = write_page(folder_, {.command = "check"});
  EXPECT_EQ(first, folder_ / "report.html");
  EXPECT_EQ(write_page(folder_, hostile_result()), first);
  const std::string edited = "<!-- for Monday -->" + read_file(first);
  replace_file(first, edited);
  for (int run = 0; run < 2; ++run)
    EXPECT_EQ(write_page(folder_, {.seconds = 1.0 * run}), folder_ / "report-2.html");
  EXPECT_EQ(read_file(first), edited);
}

/// Runs in a page of its own, which has the report in a frame.
constexpr const char* kInspector = R"html(<!DOCTYPE html><meta charset="utf-8"><body><script>
function inspect(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const top = selector => page.querySelector(selector).getBoundingClientRect().top;
  const fill = rect => frame.contentWindow.getComputedStyle(rect).fill;
  const cells = [...all('#finding-1 svg')[1].querySelectorAll('rect')];
  const facts = {
    title: page.title,
    foreign: all('script, img, link, iframe, [src], [href]:not([href^="#"])').length,
    deadLinks: all('a').filter(link => !page.querySelector(link.getAttribute('href'))).length,
    subject: all('ol a')[0].textContent,
    replay: all('.replay dd')[0].textContent,
    missed: all('.missed dd')[0].textContent,
    inOrder: top('h1') < top('.cause') && top('.cause') < top('svg') && top('svg') < top('.covered'),
    overflows: page.documentElement.scrollWidth > frame.clientWidth,
    bars: all('#finding-1 rect.expected, #finding-1 rect.actual').map(bar => Math.round(bar.getBBox().height)),
    cells: cells.filter(cell => cell.getBoundingClientRect().width > 5).length,
    colours: new Set(cells.map(fill)).size};
  document.body.textContent = 'facts:' + encodeURIComponent(JSON.stringify(facts)) + ':';
}
</script><iframe src="report.html" width="420" onload="inspect(this)"></iframe>)html";

TEST_F(Page, InChromium) {
  const auto succeeds = [&](const std::string& command) {
    // NOLINTNEXTLINE(bugprone-command-processor)
    return std::system(
               fmt::format("cd {} && {} >out 2>err", shell_word(folder_.string()), command).c_str()) == 0;
  };
  if (!succeeds("command -v chromium")) GTEST_SKIP() << "needs chromium";
  const Result result = hostile_result();
  write_page(folder_, result);
  replace_file(folder_ / "inspect.html", kInspector);
  // Its sandbox does not start as root, which CI often is.
  ASSERT_TRUE(
      succeeds("chromium --headless --no-sandbox --disable-gpu --disable-background-networking "
               "--disable-component-update --host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=profile "
               "--allow-file-access-from-files --dump-dom inspect.html"))
      << read_file(folder_ / "err");
  const std::string dom = read_file(folder_ / "out");
  std::string decoded;
  for (std::size_t at = dom.find("facts:%") + 6; dom.at(at) != ':'; at += dom[at] == '%' ? 3 : 1)
    decoded += dom[at] == '%' ? static_cast<char>(std::stoi(dom.substr(at + 1, 2), nullptr, 16)) : dom[at];
  const nlohmann::json expected{{"title", "FAILED: attnfuzz judge"},
                                {"foreign", 0},
                                {"deadLinks", 0},
                                {"subject", kHostile},
                                {"replay", result.subjects[0].findings[0].replay},
                                {"missed", "no passing case exercised sinks"},
                                {"inOrder", true},
                                {"overflows", false},
                                {"bars", {30, 60, 120, 60}},
                                {"cells", 10},
                                {"colours", 5}};
  EXPECT_EQ(nlohmann::json::parse(decoded), expected);
}

}  // namespace
}  // namespace attnfuzz::report
