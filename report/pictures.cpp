#include "report/pictures.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "report/explanation.hpp"
#include "report/text.hpp"

namespace attnfuzz::report {
namespace {

constexpr double kPictureWidth = 900;
constexpr double kLetterWidth = 6.6;
constexpr double kAxisHeight = 20;
constexpr double kWidestCell = 48;

std::string label(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     markup_text(text));
}

std::string box(const std::string& kind, double x, double y, double width, double height,
                const std::string& tip) {
  return fmt::format(
      R"(<rect class="{}" x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}"><title>{}</title></rect>)",
      kind, x, y, width, height, markup_text(tip));
}

std::string figure(const std::string& title, const std::string& note, double height,
                   const std::string& drawing) {
  return fmt::format(
      "<figure><figcaption><b>{0}</b> {1}</figcaption><div class=\"wide\">"
      "<svg role=\"img\" aria-label=\"{0}\" viewBox=\"0 0 {2} {3:.0f}\">{4}</svg></div></figure>\n",
      markup_text(title), note, kPictureWidth, height, drawing);
}

std::string swatch(const std::string& kind, const std::string& words) {
  return fmt::format(R"(<span class="key"><i class="{}"></i>{}</span>)", kind, words);
}

std::string class_of(Shade shade) { return fmt::format("s{}", static_cast<int>(shade)); }

/// Rounds up to one significant digit.
double round_up(double size) {
  const double power = std::pow(10, std::floor(std::log10(size)));
  return power * std::ceil(size / power);
}

}  // namespace

std::string weights_figure(const Weights& weights) {
  constexpr double kLeft = 56;
  constexpr double kTop = 8;
  constexpr double kBase = 128;
  if (weights.expected.empty()) return "";
  double top = 1e-6;
  for (const std::vector<float>* series : {&weights.expected, &weights.actual}) {
    for (const float weight : *series) top = weight > top ? std::min(weight, 1.0F) : top;
  }
  top = std::min(round_up(top), 1.0);
  const auto count = static_cast<double>(weights.expected.size());
  const double step = std::min((kPictureWidth - kLeft - 12) / count, kWidestCell);
  std::string drawing;
  for (const double share : {0.0, 0.5, 1.0}) {
    const double y = kBase - share * (kBase - kTop);
    drawing += fmt::format(R"(<path class="grid" d="M{} {}h{:.1f}"/>)", kLeft, y, step * count) +
               label(kLeft - 8, y + 4, "end", fmt::format("{:.3g}", share * top));
  }
  const auto ticks = static_cast<std::int64_t>(std::exp2(std::ceil(std::log2(kWidestCell / step))));
  for (std::int64_t n = 0; n < std::ssize(weights.expected); ++n) {
    const std::int64_t key = weights.first_key + n;
    const double x = kLeft + step * static_cast<double>(n);
    const bool known = !weights.actual.empty() && !std::isnan(weights.actual[n]);
    const std::string tip = fmt::format("key {}: expected {:.4g}", key, weights.expected[n]) +
                            (known ? fmt::format(", actual {:.4g}", weights.actual[n]) : "");
    const auto bar = [&](const char* kind, double from, double weight) {
      // A nonzero weight is always at least one pixel high.
      const double height = std::clamp(weight / top * (kBase - kTop), 1.0, kBase - kTop);
      if (weight > 0) drawing += box(kind, x + from * step, kBase - height, 0.42 * step, height, tip);
    };
    bar("expected", 0.08, weights.expected[n]);
    if (known) bar("actual", 0.5, weights.actual[n]);
    if (key % ticks == 0) drawing += label(x + step / 2, kBase + 15, "middle", std::to_string(key));
  }
  constexpr std::array kSources{"read back with probe values", "solved from the output",
                                "as the cause predicts them"};
  const std::string actual =
      weights.actual.empty()
          ? "<span class=\"key\">the actual weights cannot be recovered from this output</span>"
          : swatch("actual",
                   fmt::format("actual, {}", kSources.at(static_cast<std::size_t>(weights.source))));
  return figure("Attention weight of each key in " + weights.row, swatch("expected", "expected") + actual,
                kBase + kAxisHeight, drawing);
}

std::string map_figure(const ErrorMap& map, const std::string& title) {
  if (map.ratios.empty()) return "";
  const auto shorter = [](const std::string& a, const std::string& b) { return a.size() < b.size(); };
  const double left = std::max(
      56.0, 10 + kLetterWidth * static_cast<double>(
                                    std::max_element(map.lines.begin(), map.lines.end(), shorter)->size()));
  const auto cells = static_cast<double>(map.cells.size());
  const double step = std::min((kPictureWidth - left - 12) / cells, kWidestCell);
  const double height = map.lines.size() > 8 ? 12 : 18;
  std::string drawing;
  double y = 0;
  for (std::size_t line = 0; line < map.lines.size(); ++line, y += height) {
    drawing += label(left - 8, y + height / 2 + 3, "end", map.lines[line]);
    // In a large map, adjacent cells of the same shade are drawn as one rectangle.
    const bool joined = map.ratios.size() > 512;
    for (std::size_t first = 0, end = 1; first < map.cells.size(); first = end++) {
      float worst = map.at(line, first);
      for (; joined && end < map.cells.size() && shade_of(map.at(line, end)) == shade_of(worst); ++end)
        worst = std::max(worst, map.at(line, end));
      const std::string place = map.cells[first] + (end - first > 1 ? " … " + map.cells[end - 1] : "");
      drawing +=
          box(class_of(shade_of(worst)), left + step * static_cast<double>(first), y,
              step * static_cast<double>(end - first) - (joined ? 0 : 1), height - 1,
              fmt::format("{}; {}: {}", map.lines[line], place,
                          worst < 0 ? "not judged" : fmt::format("up to {:.3g} times the bound", worst)));
    }
  }
  drawing += label(left, y + 14, "start", map.cells.front());
  if (step * cells >
      kLetterWidth * static_cast<double>(map.cells.front().size() + map.cells.back().size() + 2))
    drawing += label(left + step * cells, y + 14, "end", map.cells.back());
  return figure(title, "<span class=\"key\">" + markup_text(map.across) + "</span>", y + kAxisHeight,
                drawing);
}

std::string map_legend() {
  std::string legend = "<p class=\"legend\">Error as a multiple of its bound:";
  for (const auto& [shade, words] : {std::pair{Shade::well_within, "up to 0.5"},
                                     {Shade::within, "up to 1"},
                                     {Shade::outside, "wrong, up to 10"},
                                     {Shade::far_outside, "wrong, over 10"},
                                     {Shade::not_judged, "not judged"}})
    legend += swatch(class_of(shade), words);
  return legend + "</p>\n";
}

}  // namespace attnfuzz::report
