#include "report/html.hpp"

#include <fmt/format.h>

#include "report/pictures.hpp"
#include "report/scope.hpp"
#include "report/text.hpp"
#include "support/error.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::report {
namespace {

namespace fs = std::filesystem;

/// Only this many findings get pictures, which keeps the page to a few megabytes.
constexpr int kMostIllustrated = 40;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1c2128; --soft: #59636e; --rule: #d8dde3;
  --pass: #1a7f37; --fail: #c21f2f; --no-verdict: #8a5a00; --tint: #fdf0ef; --expected: #7f9cc0; --actual: #d9480f;
  --s0: #b9bfc6; --s1: #dfe9f3; --s2: #a9c4e0; --s3: #f59f45; --s4: #c21f2f }
@media (prefers-color-scheme: dark) {
  :root { --page: #0f1318; --card: #181e25; --ink: #e4e9ee; --soft: #9ba6b2; --rule: #323b45; --pass: #4cc26a;
    --fail: #ff7b72; --no-verdict: #e3b341; --tint: #332023; --actual: #ff8a4c; --s0: #565e67; --s1: #24344a;
    --s2: #3d608a; --s4: #e5484d } }
* { box-sizing: border-box }
body { max-width: 1000px; margin: 0 auto; padding: 24px 20px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 22px } h2 { margin: 24px 0 10px; font-size: 17px } h3 { margin: 0 0 10px; font-size: 16px }
header p, small, dt, th, .key, .legend, summary { color: var(--soft); font-weight: 400 }
header p { margin: 4px 0 0 } a { color: inherit } ol { margin: 0; padding-left: 22px }
.pass { color: var(--pass) } .fail { color: var(--fail) } .no-verdict { color: var(--no-verdict) }
article { margin: 12px 0; padding: 16px 20px; border: 1px solid var(--rule); border-radius: 8px; background: var(--card) }
dl { margin: 0 } dl div { display: grid; grid-template-columns: 92px minmax(0, 1fr); margin: 0 -8px; padding: 2px 8px }
dd { margin: 0; white-space: pre-wrap }
.cause { margin-block: 4px; padding-block: 6px; border-radius: 4px; background: var(--tint) }
.cause dt { color: var(--fail) } .cause > * { font-weight: 600 }
.replay dd, .script dd, .unsaved dd, pre { font: 13px/22px ui-monospace, monospace } .replay dd { user-select: all }
pre, .wide { overflow-x: auto } summary { margin-top: 8px; cursor: pointer }
figure { margin: 14px 0 0 } figcaption { margin-bottom: 6px; font-size: 14px }
svg { display: block; width: 100%; min-width: 720px } svg text { fill: var(--soft); font-size: 11px }
.grid { stroke: var(--rule) } .legend { margin: 6px 0 0; font-size: 13px }
.key { display: inline-block; margin-left: 12px; font-size: 13px }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; background: var(--c) }
rect { fill: var(--c) } .expected { --c: var(--expected) } .actual { --c: var(--actual) }
.s0 { --c: var(--s0) } .s1 { --c: var(--s1) } .s2 { --c: var(--s2) } .s3 { --c: var(--s3) } .s4 { --c: var(--s4) }
table { margin-bottom: 10px; border-collapse: collapse }
th, td { padding: 2px 0 2px 28px; border-bottom: 1px solid var(--rule); text-align: right }
th:first-child, td:first-child { padding-left: 0; text-align: left }
</style>
)";

std::string list_of(const std::vector<Line>& lines) {
  std::string html = "<dl>\n";
  for (const auto& [label, text] : lines)
    html += fmt::format("<div class=\"{0}\"><dt>{0}</dt><dd>{1}</dd></div>\n", markup_text(label),
                        markup_text(text));
  return html + "</dl>\n";
}

std::string figures_of(const Explanation& explanation) {
  std::string html = explanation.weights ? weights_figure(*explanation.weights) : "";
  // An excess error has no maps, since they show errors against the bound.
  if (explanation.by_head.ratios.empty() && explanation.by_column.ratios.empty()) return html;
  html += map_figure(explanation.by_head, "Error as a multiple of its bound, by row and head");
  return html + map_figure(explanation.by_column, "By column") + map_legend();
}

std::string finding_html(const std::string& subject, const Finding& finding, bool outside, int number) {
  std::string html =
      fmt::format("<article id=\"finding-{}\">\n<h3><span class=\"{}\">{}</span> {} <small>{}</small></h3>\n",
                  number, outside ? "no-verdict" : "fail", outside ? "OUTSIDE" : "FAIL", markup_text(subject),
                  markup_text(finding.property + origin_text(finding)));
  html += list_of(finding_lines(finding, false));
  if (finding.explanation && number <= kMostIllustrated) html += figures_of(*finding.explanation);
  if (const std::string excerpt = case_excerpt(finding); !excerpt.empty())
    html += "<details><summary>The case</summary><pre>" + markup_text(excerpt) + "</pre></details>\n";
  return html + "</article>\n";
}

std::string findings_html(const Result& result) {
  std::string index;
  std::string articles;
  int number = 0;
  for_each_finding(result, [&](const std::string& subject, const Finding& finding, bool outside) {
    const std::string cause = first_cause(finding);
    const std::string& detail = finding.failure.detail;
    index += fmt::format("<li><a href=\"#finding-{}\">{}</a>{}: {}</li>\n", ++number, markup_text(subject),
                         outside ? ", outside its contract" : "",
                         markup_text(cause.empty() ? first_line(detail) : cause));
    articles += finding_html(subject, finding, outside, number);
  });
  if (number == 0) return "";
  if (number > kMostIllustrated)
    articles += fmt::format("<p>Only the first {} findings have pictures.</p>\n", kMostIllustrated);
  return "<h2>Findings</h2>\n" + (number > 1 ? "<ol>\n" + index + "</ol>\n" : "") + articles;
}

std::string subject_html(const SubjectResult& result) {
  const Status status = status_of(result);
  std::string html = fmt::format(
      "<article>\n<h3><span class=\"{}\">{}</span> {} <small>{}</small></h3>\n", name_of(status),
      std::array{"PASS", "FAIL", "NO VERDICT"}.at(static_cast<std::size_t>(status)),
      markup_text(result.subject), result.device.empty() ? "" : "on " + markup_text(result.device));
  if (!result.properties.empty()) {
    html += "<table>\n<tr><th>Property</th><th>Cases</th><th>Failed</th><th>Bit for bit</th></tr>\n";
    for (const PropertyCount& count : result.properties) {
      html += fmt::format("<tr{}><td>{}</td><td>{}</td><td>{}</td><td>{}</td></tr>\n",
                          count.failed > 0   ? " class=\"fail\""
                          : count.cases == 0 ? " class=\"no-verdict\""
                                             : "",
                          markup_text(count.name), with_commas(count.cases), with_commas(count.failed),
                          with_commas(count.compared_bitwise));
    }
    html += "</table>\n";
  }
  std::vector<Line> lines;
  if (const auto exercised = exercised_features(result, "\u00a0"); !exercised.empty())
    lines.push_back({"covered", exercised});
  if (const Features missed = unreached_features(result); !missed.empty())
    lines.push_back({"missed", "no passing case exercised " + missed.text()});
  for (Line& line : summary_lines(result, true)) lines.push_back(std::move(line));
  return html + list_of(lines) + "</article>\n";
}

/// The page ends with a hash of itself, which shows later whether it has been edited.
std::string seal_of(std::string_view page) {
  std::uint64_t hash = 0;
  for (const char letter : page) hash = mix_bits(hash + static_cast<unsigned char>(letter) + 1);
  return fmt::format("<!-- attnfuzz {:016x} -->\n", hash);
}

bool is_own_page(const fs::path& path) {
  try {
    const std::string page = fs::is_regular_file(fs::symlink_status(path)) ? read_file(path) : "";
    const std::size_t seal = seal_of("").size();
    return page.size() > seal &&
           page.ends_with(seal_of(std::string_view(page).substr(0, page.size() - seal)));
  } catch (const Error&) {
    return false;
  }
}

/// Returns the first name that is unused, or that holds an unedited page.
fs::path place_for_page(const fs::path& folder) {
  for (int n = 1;; ++n) {
    fs::path path = folder / (n == 1 ? "report.html" : fmt::format("report-{}.html", n));
    if (std::error_code ignored; !fs::exists(fs::symlink_status(path, ignored)) || is_own_page(path))
      return path;
  }
}

}  // namespace

std::string result_html(const Result& result) {
  const std::string verdict = verdict_text(result, false);
  const std::size_t gap = verdict.find("  ");
  std::string run = fmt::format("attnfuzz {} {}, {} oracle", ATTNFUZZ_VERSION, result.command,
                                result.oracle.empty() ? "no" : result.oracle);
  if (result.generator_version > 0 && result.command != "replay")
    run += fmt::format(", seed {}, generator version {}", result.seed, result.generator_version);
  if (result.shards > 1) run += fmt::format(", shard {}/{}", result.shard, result.shards);
  if (result.merged_shards > 0) run += ", joined from " + counted(result.merged_shards, "shard");

  std::string html(kHead);
  html += fmt::format(
      "<title>{0}: attnfuzz {1}</title>\n</head>\n<body>\n<header>\n<h1><span "
      "class=\"{2}\">{0}</span>{3}</h1>\n<p>{4}</p>\n</header>\n",
      verdict.substr(0, gap), markup_text(result.command), name_of(status_of(result)),
      markup_text(verdict.substr(gap)), markup_text(run));
  if (!result.trouble.empty()) html += "<article>" + list_of({{"stopped", result.trouble}}) + "</article>\n";
  html += findings_html(result);
  for (const auto& [title, lines] : scope_blocks(result))
    html += "<h2>Scope of " + markup_text(title) + "</h2>\n<article>\n" + list_of(lines) + "</article>\n";
  if (!result.subjects.empty()) html += "<h2>Properties and features</h2>\n";
  for (const SubjectResult& subject : result.subjects) html += subject_html(subject);
  html += "</body>\n</html>\n";
  return html + seal_of(html);
}

fs::path write_page(const fs::path& folder, const Result& result) {
  fs::path path = place_for_page(folder);
  if (!is_own_page(path)) return write_new_file(path, result_html(result));
  replace_file(path, result_html(result));
  return path;
}

void replace_page(const fs::path& folder, const Result& result) {
  if (const fs::path path = place_for_page(folder); is_own_page(path))
    replace_file(path, result_html(result));
}

}  // namespace attnfuzz::report
