// Says where the wrong elements of the gradients lie, and what they have in common.
#include <fmt/format.h>

#include <set>

#include "oracle/attention/geometry.hpp"
#include "oracle/backward/judge.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle::backward {
namespace {

constexpr std::int64_t kMapCells = 64;
constexpr int kMapHeads = 32;

/// Such as "rows 0 to 3, 7".
std::string runs_text(const char* noun, const std::set<std::int64_t>& indices) {
  constexpr std::size_t kMostRuns = 4;
  std::vector<std::string> runs;
  for (auto at = indices.begin(); at != indices.end(); ++at) {
    const std::int64_t first = *at;
    while (std::next(at) != indices.end() && *std::next(at) == *at + 1) ++at;
    runs.push_back(first == *at ? with_commas(first) : with_commas(first) + " to " + with_commas(*at));
  }
  if (runs.size() > kMostRuns)
    return fmt::format("{} between {} and {}", counted(std::ssize(indices), noun),
                       with_commas(*indices.begin()), with_commas(*indices.rbegin()));
  return fmt::format("{}{} {}", noun, indices.size() > 1 ? "s" : "", fmt::join(runs, ", "));
}

/// What the wrong elements of one gradient have in common.
struct Errors {
  std::int64_t wrong = 0;
  std::int64_t not_finite = 0;
  std::int64_t zeros = 0;
  std::set<std::int64_t> tokens;
  std::set<std::int64_t> heads;
  std::set<std::int64_t> columns;
};

/// Says what sets the tokens apart, if it is one of the things that kernels often forget.
const char* shared_trait(const Problem& problem, const Gradients& gradients, Output output,
                         const std::set<std::int64_t>& tokens) {
  const Options& options = problem.semantics.options;
  const auto all_have = [&](const auto& has_trait) {
    return std::ranges::all_of(tokens, [&](std::int64_t token) {
      const auto [request, index] = locate(problem, output, token);
      return has_trait(problem.requests[request], index, token);
    });
  };
  if (is_of_keys(output)) {
    if (all_have([](const RequestInputs& request, auto, auto) { return request.q_len == 0; }))
      return "their requests have no query rows";
    const auto is_unseen = [&](const RequestInputs& request, std::int64_t key, auto) {
      return request.q_len == 0 || key < visible(options, request, 0).begin ||
             key >= visible(options, request, request.q_len - 1).end;
    };
    return all_have(is_unseen) ? "no row sees these keys" : nullptr;
  }
  if (output != Output::dq) return nullptr;
  const auto sees = [&](std::int64_t count) {
    return [&options, count](const RequestInputs& request, std::int64_t row, auto) {
      return visible(options, request, row).size() == count;
    };
  };
  if (all_have(sees(0))) return "these rows see no key";
  const Bounded& lse = gradients[Output::lse];
  const auto is_far_below = [&](const RequestInputs&, auto, std::int64_t token) {
    const auto heads = std::span(lse.values).subspan(lse.index(token, 0, 0), lse.heads);
    return std::ranges::min(heads) < -std::log(largest_finite(problem.semantics.out_dtype));
  };
  if (all_have(is_far_below))
    return "the log-sum-exp of these rows is so low that exp(0 - LSE) overflows, as it would for an "
           "unmasked key of a tile's padding";
  return all_have(sees(1)) ? "these rows see exactly one key" : nullptr;
}

std::string place_text(const Problem& problem, Output output, const Bounded& exact, const Errors& errors) {
  std::set<std::int64_t> requests;
  std::set<std::int64_t> indices;
  for (const std::int64_t token : errors.tokens) {
    const auto [request, index] = locate(problem, output, token);
    requests.insert(request);
    indices.insert(index);
  }
  std::vector<std::string> parts;
  if (std::ssize(errors.tokens) < exact.tokens) {
    if (problem.requests.size() > 1) parts.push_back(runs_text("request", requests));
    parts.push_back(runs_text(is_of_keys(output) ? "key" : "row", indices));
  }
  if (std::ssize(errors.heads) < exact.heads) parts.push_back(runs_text("head", errors.heads));
  if (std::ssize(errors.columns) < exact.columns)
    parts.push_back(runs_text(output == Output::dmask ? "key" : "column", errors.columns));
  return parts.empty() ? "" : fmt::format(", in {}", fmt::join(parts, "; "));
}

ErrorMap map_of(Output output, const Bounded& exact, const TensorView& got) {
  const char* noun = is_of_keys(output) ? "key" : "row";
  const std::int64_t each = (exact.tokens + kMapCells - 1) / kMapCells;
  ErrorMap map{.across =
                   fmt::format("{} of {}s 0 to {}", symbol_of(output), noun, with_commas(exact.tokens - 1))};
  for (int head = 0; head < std::min(exact.heads, kMapHeads); ++head)
    map.lines.push_back(fmt::format("head {}", head));
  for (std::int64_t first = 0; first < exact.tokens; first += each) {
    map.cells.push_back(
        each == 1 ? fmt::format("{} {}", noun, first)
                  : fmt::format("{}s {} to {}", noun, first, std::min(first + each, exact.tokens) - 1));
  }
  map.ratios.assign(map.lines.size() * map.cells.size(), ErrorMap::kNotJudged);
  for_each_element(exact, got, [&](std::int64_t token, int head, auto, const Element& element, float value) {
    if (head >= kMapHeads || (!element.judged && element.admits(value))) return;
    float& cell = map.ratios[head * map.cells.size() + token / each];
    const double ratio = std::isnan(value) ? kInfinity : element.error(value) / element.bound;
    cell = std::max(cell, static_cast<float>(std::min(ratio, 1e30)));
  });
  return map;
}

}  // namespace

void describe_errors(const Evidence& call, const Gradients& gradients, Explanation& explanation) {
  std::vector<std::string_view> right;
  for (const auto& [output, got] : call.results) {
    const Bounded& exact = gradients[output];
    Errors errors;
    bool is_all_zero = true;
    for_each_element(exact, got, [&](auto token, int head, auto column, const Element& element, float value) {
      is_all_zero = is_all_zero && value == 0;
      if (element.admits(value)) return;
      ++errors.wrong;
      errors.not_finite += std::isfinite(value) ? 0 : 1;
      errors.zeros += value == 0 ? 1 : 0;
      errors.tokens.insert(errors.tokens.end(), token);
      errors.heads.insert(head);
      errors.columns.insert(column);
    });
    if (errors.wrong == 0) {
      right.push_back(symbol_of(output));
      continue;
    }
    const char* state = errors.not_finite == errors.wrong ? "NaN, infinite or unwritten"
                        : errors.zeros == errors.wrong    ? "wrongly zero"
                                                          : "wrong";
    std::string line =
        fmt::format("{}: {} of {} {} {}{}", symbol_of(output), with_commas(errors.wrong),
                    counted(std::ssize(exact.values), "element"), errors.wrong == 1 ? "is" : "are", state,
                    place_text(call.problem, output, exact, errors));
    if (is_all_zero) line += "; it is all zeros, which is also how a gradient of None is read";
    if (const char* trait = shared_trait(call.problem, gradients, output, errors.tokens))
      line += fmt::format("; {}", trait);
    explanation.where.push_back(std::move(line));
    if (explanation.by_head.ratios.empty()) explanation.by_head = map_of(output, exact, got);
  }
  if (!explanation.where.empty() && !right.empty())
    explanation.where.push_back(fmt::format("within the bound: {}", fmt::join(right, ", ")));
}

}  // namespace attnfuzz::oracle::backward
