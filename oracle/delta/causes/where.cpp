#include "oracle/delta/causes/where.hpp"

#include <fmt/format.h>

#include <set>

#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle::linear {
namespace {

bool has_non_finite(const Results& got) {
  const auto has = [](const Matrix& values) {
    return std::ranges::any_of(values.all(), [](double value) { return !std::isfinite(value); });
  };
  return has(got.out) || std::ranges::any_of(got.states, has);
}

/// The lowest sum of one channel's gates within a chunk of 64 tokens.
double lowest_summed_gate(const Head& head) {
  double lowest = 0;
  for (int c = 0; c < head.g.columns(); ++c) {
    double sum = 0;
    for (int t = 0; t < head.tokens(); ++t)
      lowest = std::min(lowest, sum = (t % 64 == 0 ? 0 : sum) + head.g[t][c]);
  }
  return lowest;
}

void add_non_finite(const SeenCall& call, std::vector<std::string>& where) {
  const auto first =
      std::ranges::find_if(call.heads, [](const SeenHead& seen) { return has_non_finite(seen.got); });
  if (first == call.heads.end()) return;
  where.emplace_back("some results are NaN or infinite, or were never written");
  const double lowest = lowest_summed_gate(call.inputs_of(*first));
  if (lowest < -88) {
    where.push_back(fmt::format(
        "the gates there sum to {:.0f} within 64 tokens, and exp(-sum) overflows fp32 below -88.7", lowest));
  }
}

}  // namespace

std::vector<std::string> where_wrong(const SeenCall& call) {
  std::set<std::int64_t> sequences;
  std::set<int> heads;
  int first_token = INT32_MAX;
  bool in_state = false;
  for (const SeenHead& seen : call.heads) {
    if (!seen.is_wrong()) continue;
    sequences.insert(call.problem.sequences[seen.id.sequence].request);
    heads.insert(seen.id.head);
    if (seen.first_wrong_token() < seen.got.out.rows())
      first_token = std::min(first_token, seen.first_wrong_token());
    for (const Matrix& ratios : seen.compared.ratios.states)
      in_state = in_state || std::ranges::max(ratios.all()) > 1;
  }
  const auto listed = [](const auto& all, const char* noun) {
    return all.size() > 6
               ? fmt::format("{} from {} to {}", counted(std::ssize(all), noun), *all.begin(), *all.rbegin())
               : fmt::format("{}{} {}", noun, all.size() > 1 ? "s" : "", fmt::join(all, ", "));
  };
  const bool has_states = !call.heads.front().got.states.empty();
  const std::string what = first_token == INT32_MAX
                               ? "the output is right, and only the state is wrong"
                               : fmt::format("the output is first wrong at token {}{}", first_token,
                                             !has_states ? ""
                                             : in_state  ? ", and the state is wrong too"
                                                         : ", and the state is right");
  std::vector where{fmt::format("{}, {}: {}", listed(sequences, "sequence"), listed(heads, "head"), what)};
  if (const std::int64_t all = std::ssize(call.problem.sequences) * call.problem.heads.v;
      std::ssize(call.heads) < all)
    where.push_back(
        fmt::format("that is from a sample of {} of the {} heads of all sequences", call.heads.size(), all));
  if (const std::span out = call.heads.front().got.out.all();
      first_token != INT32_MAX && std::ranges::count(out, 0) == std::ssize(out))
    where.emplace_back("the output of the first of them is all zeros");
  add_non_finite(call, where);
  return where;
}

ErrorMap map_of(const SeenCall& call) {
  constexpr int kMostCells = 128;
  const std::size_t sequence = call.heads.front().id.sequence;
  const int tokens = call.problem.sequences[sequence].length;
  const auto has_wrong_output = [&](const SeenHead& seen) {
    return seen.id.sequence == sequence && seen.first_wrong_token() < tokens;
  };
  if (std::ranges::none_of(call.heads, has_wrong_output)) return {};
  const auto each = static_cast<int>(ceil_div(tokens, kMostCells));
  const auto span = [](int first, int end) {
    return end - first == 1 ? fmt::format("token {}", first) : fmt::format("tokens {} to {}", first, end - 1);
  };
  ErrorMap map{.across = span(0, tokens)};
  for (int first = 0; first < tokens; first += each)
    map.cells.push_back(span(first, std::min(first + each, tokens)));
  for (int head = 0; head < call.problem.heads.v; ++head) {
    const auto seen = std::ranges::find(call.heads, HeadId{sequence, head}, &SeenHead::id);
    if (seen == call.heads.end()) continue;
    map.lines.push_back(fmt::format("head {}", head));
    for (int first = 0; first < tokens; first += each) {
      const std::span ratios = seen->compared.ratios.out.all().subspan(first, std::min(each, tokens - first));
      map.ratios.push_back(static_cast<float>(std::min(std::ranges::max(ratios), 1e30)));
    }
  }
  return map;
}

}  // namespace attnfuzz::oracle::linear
