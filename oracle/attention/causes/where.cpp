#include "oracle/attention/causes/where.hpp"

#include <fmt/format.h>

#include "support/words.hpp"

namespace attnfuzz::oracle {
namespace {

constexpr std::int64_t kMostLines = 32;
constexpr std::int64_t kMostCells = 128;
constexpr std::int64_t kColumnLines = 8;
constexpr std::int64_t kSmallestTile = 8;

using Numbers = std::map<std::int64_t, bool>;

std::string span_text(const std::string& noun, std::int64_t first, std::int64_t last) {
  return first == last ? fmt::format("{} {}", noun, first) : fmt::format("{}s {} to {}", noun, first, last);
}

std::string rows_text(const JudgedCall& call, std::int64_t first_row, std::int64_t last_row) {
  const RowId first = call.id_at(first_row * call.heads().q);
  const RowId last = call.id_at(last_row * call.heads().q);
  if (first.request != last.request)
    return fmt::format("request {}, row {} to request {}, row {}", first.request, first.row, last.request,
                       last.row);
  const bool several = call.evidence().problem.requests.size() > 1;
  return (several ? fmt::format("request {}, ", first.request) : "") + span_text("row", first.row, last.row);
}

std::string amount(const JudgedCall& call) {
  const JudgedCall::Symptoms& symptoms = call.symptoms();
  const std::int64_t rows = std::ssize(call.ratios());
  if (call.residual().wrong == 0) {
    const auto excessive = std::ranges::count_if(call.ratios(), [](float ratio) { return ratio > 1; });
    return fmt::format(
        "every element is within its worst-case bound, but about {} of {} have too large an error",
        with_commas(excessive), counted(rows, "row"));
  }
  const std::int64_t wrong = call.residual().wrong - symptoms.lse;
  const std::string lse = fmt::format("{} of {}", with_commas(symptoms.lse), counted(rows, "log-sum-exp"));
  if (wrong == 0) return fmt::format("the output is right; wrong: {}", lse);
  std::string text =
      fmt::format("wrong: {} of {}", with_commas(wrong), counted(rows * call.heads().v_size, "element"));
  const auto share = [&](std::int64_t count, const char* what) {
    if (count > 0) text += fmt::format(" ({} {})", count == wrong ? "all" : with_commas(count), what);
  };
  share(symptoms.not_finite, "NaN or infinite");
  // A few zeros can occur by chance, so mention them only if they are the majority.
  share(2 * symptoms.zero > wrong ? symptoms.zero : 0, "zero");
  const bool has_lse = call.residual().elements > rows * call.heads().v_size;
  return symptoms.lse > 0 ? text + " and " + lse : has_lse ? text + "; the log-sum-exp is right" : text;
}

/// Errors begin after index `right` and no later than `wrong`. `edge` is a page or tile boundary there.
struct Onset {
  std::int64_t right = 0;
  std::int64_t wrong = 0;
  std::int64_t edge = 0;
  std::string edge_text;
};

/// Finds a page or tile boundary with no wrong index before it, and at least 80% wrong after it.
std::optional<Onset> onset(const Numbers& numbers, std::int64_t page_size) {
  const auto is_wrong = [](const auto& entry) { return entry.second; };
  const auto first = std::find_if(numbers.begin(), numbers.end(), is_wrong);
  if (first == numbers.begin() || first == numbers.end()) return std::nullopt;
  if (10 * std::count_if(first, numbers.end(), is_wrong) < 8 * std::distance(first, numbers.end()))
    return std::nullopt;
  Onset found{std::prev(first)->first, first->first};
  const auto has_edge = [&](std::int64_t unit) {
    found.edge = found.wrong / unit * unit;
    return found.edge > std::max<std::int64_t>(found.right, 0);
  };
  if (page_size > 1 && has_edge(page_size)) {
    found.edge_text = fmt::format("where page {} begins", found.edge / page_size);
    return found;
  }
  for (std::int64_t unit = std::int64_t{1} << 32; unit >= kSmallestTile; unit /= 2) {
    if (!has_edge(unit)) continue;
    found.edge_text = fmt::format("which is a tile edge for tile sizes up to {}", unit);
    return found;
  }
  return std::nullopt;
}

/// Divides `count` things into at most `most` bins of equal size.
struct Bins {
  Bins(std::int64_t things, std::int64_t most) : count(things), each((things + most - 1) / most) {}
  std::int64_t size() const { return (count + each - 1) / each; }
  std::int64_t first(std::int64_t bin) const { return bin * each; }
  std::int64_t last(std::int64_t bin) const { return std::min(count, (bin + 1) * each) - 1; }

  std::int64_t count;
  std::int64_t each;
};

}  // namespace

std::string runs_text(const std::string& noun, const Numbers& numbers) {
  constexpr std::size_t kMostRuns = 6;
  std::vector<std::string> runs;
  std::int64_t count = 0;
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  bool too_many = false;
  for (auto at = numbers.begin(); at != numbers.end(); ++at) {
    if (!at->second) continue;
    const auto first = at;
    while (std::next(at) != numbers.end() && std::next(at)->second) ++at;
    if (count == 0) lowest = first->first;
    highest = at->first;
    count += std::distance(first, at) + 1;
    if (runs.size() >= kMostRuns)
      too_many = true;
    else if (at->first - first->first > 1)
      runs.push_back(fmt::format("{} to {}", first->first, at->first));
    else
      for (auto one = first; one != std::next(at); ++one) runs.push_back(std::to_string(one->first));
  }
  if (too_many) return fmt::format("{} between {} and {}", counted(count, noun), lowest, highest);
  if (runs.size() < 2) return runs.empty() ? "" : fmt::format("{}{} {}", noun, count > 1 ? "s" : "", runs[0]);
  return fmt::format("{}s {} and {}", noun, fmt::join(runs.begin(), runs.end() - 1, ", "), runs.back());
}

std::string row_text(const Problem& problem, const RowId& id) {
  return fmt::format("{}row {}, head {}",
                     problem.requests.size() > 1 ? fmt::format("request {}, ", id.request) : "", id.row,
                     id.head);
}

std::vector<std::string> where_errors_lie(const JudgedCall& call, bool with_edges) {
  const Problem& problem = call.evidence().problem;
  Numbers requests;
  Numbers heads;
  Numbers columns;
  Numbers last_keys;
  const auto mark = [&](auto&& visit) {
    for (std::int64_t index = 0; index < std::ssize(call.ratios()); ++index) {
      if (call.ratios()[index] >= 0) visit(call.id_at(index), call.ratios()[index] > 1);
    }
  };
  mark([&](const RowId& id, bool wrong) {
    requests[id.request] |= wrong;
    heads[id.head] |= wrong;
    const KeyRange keys = visible(problem.semantics.options, problem.requests[id.request], id.row);
    last_keys[keys.empty() ? -1 : keys.end - 1] |= wrong;
  });
  Numbers rows;
  mark([&](const RowId& id, bool wrong) {
    if (requests[id.request]) rows[id.row] |= wrong;
  });
  if (call.residual().wrong > call.symptoms().lse) {
    for (int c = 0; c < call.heads().v_size; ++c) columns[c] = call.wrong_columns()[c];
  }

  std::vector<std::string> places;
  for (const auto& [noun, numbers] :
       {std::pair{"request", &requests}, {"row", &rows}, {"head", &heads}, {"column", &columns}}) {
    const auto wrong =
        std::count_if(numbers->begin(), numbers->end(), [](const auto& entry) { return entry.second; });
    // In a wrong row some columns stay within their bounds by chance.
    const bool most = numbers == &columns && 4 * wrong > 3 * std::ssize(columns);
    if (numbers->size() > 1)
      places.push_back(wrong == std::ssize(*numbers) ? fmt::format("every {}", noun)
                       : most                        ? "most columns"
                                                     : runs_text(noun, *numbers));
  }
  std::vector<std::string> sentences{amount(call)};
  if (!places.empty()) sentences.push_back(fmt::format("in {}", fmt::join(places, "; ")));

  if (!with_edges) return sentences;
  const std::optional<Onset> key = onset(last_keys, call.evidence().page_size);
  if (key && key->wrong == key->right + 1) {
    sentences.push_back(
        fmt::format("errors begin with the rows that reach key {}, {}", key->edge, key->edge_text));
  } else if (key) {
    sentences.push_back(fmt::format(
        "rows that end by key {} are right and those that reach key {} are not; between them lies key {}, {}",
        key->right, key->wrong, key->edge, key->edge_text));
  }
  if (const std::optional<Onset> row = onset(rows, 0); row && row->edge == row->wrong)
    sentences.push_back(fmt::format("errors begin at row {}, {}", row->edge, row->edge_text));
  return sentences;
}

ErrorMap map_by_head(const JudgedCall& call) {
  const int heads = call.heads().q;
  const Bins lines(heads, kMostLines);
  const Bins cells(std::ssize(call.ratios()) / heads, kMostCells);
  ErrorMap map{.across = rows_text(call, 0, cells.count - 1)};
  for (std::int64_t n = 0; n < lines.size(); ++n)
    map.lines.push_back(span_text("head", lines.first(n), lines.last(n)));
  for (std::int64_t n = 0; n < cells.size(); ++n)
    map.cells.push_back(rows_text(call, cells.first(n), cells.last(n)));
  map.ratios.assign(lines.size() * cells.size(), ErrorMap::kNotJudged);
  for (std::int64_t index = 0; index < std::ssize(call.ratios()); ++index) {
    float& cell = map.ratios[index % heads / lines.each * cells.size() + index / heads / cells.each];
    cell = std::max(cell, call.ratios()[index]);
  }
  return map;
}

ErrorMap map_by_column(const JudgedCall& call) {
  const Bins cells(call.heads().v_size, kMostCells);
  const std::int64_t rows = std::ssize(call.ratios());
  const bool has_lse = call.residual().elements > rows * cells.count;
  ErrorMap map{.across = span_text("column", 0, cells.count - 1) + (has_lse ? ", then the log-sum-exp" : "")};
  for (std::int64_t n = 0; n < cells.size(); ++n)
    map.cells.push_back(span_text("column", cells.first(n), cells.last(n)));
  if (has_lse) map.cells.emplace_back("log-sum-exp");
  for (std::int64_t index = 0; index < rows && std::ssize(map.lines) < kColumnLines; ++index) {
    if (rows > kColumnLines && !(call.ratios()[index] > 1)) continue;
    const RowId id = call.id_at(index);
    const OwnedAnswer answer = call.answer({}, id);
    const RequestOutputs& outputs = call.evidence().outputs[id.request];
    const std::size_t start = map.ratios.size();
    map.lines.push_back(row_text(call.evidence().problem, id));
    map.ratios.resize(start + map.cells.size(), ErrorMap::kNotJudged);
    const auto show = [&](float& cell, const Element& element, double got) {
      cell = std::max(cell, narrowed_ratio(error_over_bound(element, got), !element.admits(got)));
    };
    for (int c = 0; c < cells.count; ++c)
      show(map.ratios[start + c / cells.each], answer.out[c], outputs.out.at(id.row, id.head, c));
    if (has_lse) show(map.ratios.back(), answer.lse, outputs.lse.at(id.row, id.head, 0));
  }
  return map;
}

}  // namespace attnfuzz::oracle
