#include "oracle/attention/causes/non_finite.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "oracle/attention/causes/plain_row.hpp"
#include "oracle/attention/statistical/row_test.hpp"

namespace attnfuzz::oracle {
namespace {

/// Each call contributes at most this many rows of each kind, or as many as have this many keys in all.
constexpr std::int64_t kRowsOfAKind = 48;
constexpr std::int64_t kKeysOfAKind = 1 << 16;
constexpr std::int64_t kLargestTile = 1024;
/// A threshold could separate a few rows by chance, so it needs this many.
constexpr std::size_t kFewestForThreshold = 4;

struct ComparedRow {
  bool is_bad = false;
  bool is_beside_bad = false;  ///< Its call has a bad row.
  std::int64_t kv_len = 0;
  std::int64_t first_seen = -1;
  std::int64_t last_seen = -1;
  double scale = 0;
  double top_score = -kInfinity;
  double largest_dot = 0;
  double largest_sum = 0;
  double largest_v = 0;
};
using ComparedRows = std::vector<ComparedRow>;

ComparedRow compared_row(const RowUnderTest& row, bool is_bad) {
  const PlainRow plain = plain_row(row);
  ComparedRow facts{
      .is_bad = is_bad, .kv_len = row.request.kv_len, .scale = row.rule.scale, .largest_v = plain.largest_v};
  for (std::size_t n = 0; n < plain.scores.size(); ++n) {
    if (plain.scores[n] == -kInfinity) continue;
    facts.last_seen = row.rule.keys.begin + static_cast<std::int64_t>(n);
    if (facts.first_seen < 0) facts.first_seen = facts.last_seen;
    facts.top_score = std::max(facts.top_score, plain.scores[n]);
    facts.largest_dot = std::max(facts.largest_dot, std::abs(plain.dots[n]));
  }
  for (const double element : plain.out)
    facts.largest_sum = std::max(facts.largest_sum, std::abs(element) * plain.denominator);
  return facts;
}

void add_compared_rows(const JudgedCall& call, ComparedRows& rows) {
  const Evidence& evidence = call.evidence();
  std::array<std::vector<RowId>, 2> good_and_bad;
  for (std::int64_t index = 0; index < std::ssize(call.ratios()); ++index) {
    const float ratio = call.ratios()[index];
    const RowId id = call.id_at(index);
    const auto is_finite = [](double value) { return std::isfinite(value); };
    // A row that is wrong in some other way, or that a correct kernel could overflow in, counts as neither.
    if (ratio >= 0 && ratio <= 1) good_and_bad[0].push_back(id);
    if (std::isinf(ratio) &&
        !std::ranges::all_of(output_row(evidence.problem, evidence.outputs, id), is_finite))
      good_and_bad[1].push_back(id);
  }
  for (const bool is_bad : {false, true}) {
    const std::vector<RowId>& ids = good_and_bad.at(is_bad ? 1 : 0);
    const std::int64_t count = std::min(std::ssize(ids), kRowsOfAKind);
    for (std::int64_t n = 0, keys = 0; n < count && keys < kKeysOfAKind; ++n) {
      const RowUnderTest row =
          stated_row(evidence.problem, ids[n * (std::ssize(ids) - 1) / std::max<std::int64_t>(count - 1, 1)]);
      keys += row.rule.keys.size();
      rows.push_back(compared_row(row, is_bad));
      rows.back().is_beside_bad = !good_and_bad[1].empty();
    }
  }
}

/// A call without a bad row may lack something else that the fault needs. So its rows can support a trait,
/// but contradict it only if there are no correct rows beside bad ones.
bool sets_apart(const ComparedRows& rows, const std::function<bool(const ComparedRow&)>& has_trait) {
  const bool has_neighbours =
      std::ranges::any_of(rows, [](const ComparedRow& row) { return row.is_beside_bad && !row.is_bad; });
  return std::ranges::all_of(rows, [&](const ComparedRow& row) {
    return row.is_bad ? has_trait(row) : !has_trait(row) || (has_neighbours && !row.is_beside_bad);
  });
}

std::string visibility_trait(const ComparedRows& rows) {
  if (sets_apart(rows, [](const ComparedRow& row) { return row.last_seen < 0; })) return "see no key";
  if (sets_apart(rows, [](const ComparedRow& row) { return row.scale < 0; })) return "have a negative scale";
  if (sets_apart(rows, [](const ComparedRow& row) { return row.scale == 0; })) return "have a scale of 0";
  for (std::int64_t tile = kLargestTile; tile > 1; tile /= 2) {
    if (sets_apart(rows,
                   [=](const ComparedRow& row) { return row.last_seen < (row.kv_len - 1) / tile * tile; }))
      return fmt::format("see no key in the last tile or split, if those have {} keys", tile);
    if (sets_apart(rows, [=](const ComparedRow& row) { return row.first_seen >= tile; }))
      return fmt::format("see no key in the first tile or split, if those have {} keys", tile);
  }
  return "";
}

void add_thresholds(const ComparedRows& rows, std::vector<std::string>& sentences) {
  struct Measure {
    double ComparedRow::* member;
    double sign;
    const char* name;
  };
  for (const auto& [member, sign, name] :
       {Measure{&ComparedRow::top_score, 1, "the largest score"},
        Measure{&ComparedRow::top_score, -1, "the largest score"},
        Measure{&ComparedRow::largest_dot, 1, "the largest |q.k| before scaling"},
        Measure{&ComparedRow::largest_sum, 1, "the weighted sum of V before normalising"},
        Measure{&ComparedRow::largest_v, 1, "the largest |v|"}}) {
    double least_bad = kInfinity;
    double most_good = -kInfinity;
    for (const ComparedRow& row : rows) {
      if (row.is_bad) least_bad = std::min(least_bad, sign * row.*member);
      if (!row.is_bad && row.last_seen >= 0) most_good = std::max(most_good, sign * row.*member);
    }
    if (!(least_bad > most_good) || !std::isfinite(least_bad - most_good)) continue;
    sentences.push_back(fmt::format(
        "{} is at {} {:.6g} in the rows that are not finite, and at {} {:.6g} in the correct ones", name,
        sign > 0 ? "least" : "most", sign * least_bad, sign > 0 ? "most" : "least", sign * most_good));
  }
}

}  // namespace

std::vector<std::string> traits_of_non_finite_rows(std::span<const JudgedCall> calls) {
  if (calls.front().symptoms().not_finite == 0) return {};
  ComparedRows rows;
  for (const JudgedCall& call : calls) add_compared_rows(call, rows);
  const auto bad = static_cast<std::size_t>(std::ranges::count_if(rows, &ComparedRow::is_bad));
  if (bad == 0 || bad == rows.size()) return {};
  if (const std::string trait = visibility_trait(rows); !trait.empty())
    return {"the rows that are not finite are exactly those that " + trait};
  std::vector<std::string> sentences;
  if (rows.size() >= kFewestForThreshold) add_thresholds(rows, sentences);
  return sentences;
}

}  // namespace attnfuzz::oracle
