#include "report/explanation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "support/words.hpp"

namespace attnfuzz::report {
namespace {

constexpr std::size_t kMapWidth = 72;
constexpr std::size_t kMapLines = 8;

void add_causes(const Explanation& explanation, std::vector<Line>& lines) {
  for (const Cause& cause : explanation.causes) {
    const bool first = &cause == &explanation.causes.front();
    lines.push_back({first ? "cause" : "or",
                     cause.text + (first ? ". If that is assumed, the whole output matches." : "")});
  }
  if (!explanation.causes.empty()) return;
  if (explanation.consistent_with.empty())
    lines.push_back({"unknown", "No known mistake explains this output."});
  for (const Cause& cause : explanation.consistent_with) {
    const bool first = &cause == &explanation.consistent_with.front();
    lines.push_back({first ? "maybe" : "or",
                     (first ? "Less precise arithmetic would give these errors: " : "") + cause.text});
  }
  if (explanation.nearest) lines.push_back({"nearest", explanation.nearest->text});
}

std::string boundary_text(const std::vector<Boundary>& boundaries) {
  std::vector<std::string> sentences;
  std::vector<std::string> irrelevant;
  for (const auto& [dimension, fails, passes, text] : boundaries) {
    if (!text.empty()) sentences.push_back(text);
    if (!text.empty() || fails.empty()) continue;
    const bool is_numeric = std::isdigit(static_cast<unsigned char>(fails.front().front())) != 0;
    irrelevant.push_back(is_numeric ? fmt::format("{} ({} to {})", dimension, fails.front(), fails.back())
                                    : dimension);
  }
  if (!irrelevant.empty())
    sentences.push_back(fmt::format("does not depend on {}", fmt::join(irrelevant, ", ")));
  return fmt::format("{}", fmt::join(sentences, "\n"));
}

std::string needs_text(const Finding& finding) {
  std::vector<std::string> parts;
  if (const Features needed = finding.passes_without; !needed.empty())
    parts.push_back(fmt::format("{}: the case passes without {}", needed.text(),
                                needed.members().size() > 1 ? "any one of them" : "it"));
  if (!finding.fails_without.empty())
    parts.push_back("it still fails without " + finding.fails_without.text());
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

std::vector<Line> explanation_lines(const Finding& finding) {
  std::vector<Line> lines;
  if (!finding.boundaries.empty()) lines.push_back({"when", boundary_text(finding.boundaries)});
  if (const auto& explanation = finding.explanation) {
    add_causes(*explanation, lines);
    if (finding.refuting) {
      lines.push_back({"but", "the smallest case that contradicts it has " +
                                  describe(*finding.refuting).at(finding.failure.call) +
                                  (finding.refuting_file.empty() ? "" : "\n" + finding.refuting_file)});
    }
    if (!explanation->keys.empty())
      lines.push_back({"keys", fmt::format("{}", fmt::join(explanation->keys, "\n"))});
    lines.push_back({"where", fmt::format("{}", fmt::join(explanation->where, "\n"))});
  }
  if (const std::string needs = needs_text(finding); !needs.empty()) lines.push_back({"needs", needs});
  return lines;
}

std::string first_cause(const Finding& finding) {
  return finding.explanation && !finding.explanation->causes.empty()
             ? finding.explanation->causes.front().text
             : "";
}

Shade shade_of(float ratio) {
  if (ratio < 0) return Shade::not_judged;
  if (ratio <= 1) return ratio <= 0.5F ? Shade::well_within : Shade::within;
  return ratio <= 10 ? Shade::outside : Shade::far_outside;
}

std::string map_line(const ErrorMap& map, std::size_t line, std::size_t width) {
  constexpr std::string_view kMarks = "?..x#";
  const std::size_t each = (map.cells.size() + width - 1) / width;
  std::string marks;
  for (std::size_t first = 0; first < map.cells.size(); first += each) {
    float worst = ErrorMap::kNotJudged;
    for (std::size_t cell = first; cell < std::min(first + each, map.cells.size()); ++cell)
      worst = std::max(worst, map.at(line, cell));
    marks += kMarks.at(static_cast<std::size_t>(shade_of(worst)));
  }
  return marks;
}

std::string small_map(const Explanation& explanation) {
  const ErrorMap& map =
      explanation.by_head.ratios.size() <= kMapLines ? explanation.by_column : explanation.by_head;
  if (map.ratios.empty()) return "";
  std::vector<std::pair<std::string, std::string>> shown;
  std::size_t name_width = 0;
  std::int64_t more = 0;
  bool unjudged = false;
  for (std::size_t line = 0; line < map.lines.size(); ++line) {
    std::string marks = map_line(map, line, kMapWidth);
    if (map.lines.size() > kMapLines && marks.find_first_of("x#") == std::string::npos) continue;
    if (shown.size() == kMapLines) {
      ++more;
      continue;
    }
    name_width = std::max(name_width, map.lines[line].size());
    unjudged = unjudged || marks.find('?') != std::string::npos;
    shown.emplace_back(map.lines[line], std::move(marks));
  }
  std::string text = map.across;
  for (const auto& [name, marks] : shown) text += fmt::format("\n{:<{}}  {}", name, name_width, marks);
  if (more > 0) text += fmt::format("\nand {} with errors", counted(more, "more line"));
  return text + "\n. within its bound   x outside   # over 10 times outside" +
         (unjudged ? "   ? not judged" : "");
}

}  // namespace attnfuzz::report
