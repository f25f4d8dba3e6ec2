#include "oracle/attention/causes/census.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "oracle/attention/causes/judged_call.hpp"
#include "oracle/attention/causes/where.hpp"
#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/statistical/row_test.hpp"

namespace attnfuzz::oracle {
namespace {

/// This many of the first requests, and of the first KV heads, are tried as the source.
constexpr int kMostSources = 32;

/// One column of one census.
struct Reading {
  const Evidence* census;
  int column;
  std::int64_t key;
  double sum;    ///< The sum of V over the keys that the row read.
  double own;    ///< The row's own V at that key.
  double slack;  ///< The most by which rounding can have changed `sum`.
  bool is_visible;

  bool is_near(double value) const { return std::abs(sum - value) <= slack; }
  /// How often the own key was read, if that explains the sum.
  std::optional<double> own_count() const {
    const double count = std::round(sum / own);
    return count >= 0 && is_near(count * own) ? std::optional(count) : std::nullopt;
  }
};

void add_readings(const Evidence& census, const RowId& id, std::vector<Reading>& readings) {
  const RowUnderTest row = stated_row(census.problem, id);
  const std::vector<double> got = output_row(census.problem, census.outputs, id);
  const Setting setting = setting_of(row.semantics, row.request);
  const double roundoff = unit_roundoff(setting.out) + unit_roundoff(setting.working(setting.v));
  std::vector<float> v(got.size());
  for (std::int64_t key = 0; key < row.request.kv_len; ++key) {
    read_vector(row.request.v, key, row.rule.kv_head, v);
    const auto column = static_cast<int>(std::ranges::find_if(v, [](float x) { return x != 0; }) - v.begin());
    if (column == std::ssize(v)) continue;
    const double sum = got[column] * static_cast<double>(row.rule.keys.size()) / row.rule.descale.v;
    readings.push_back({&census, column, key, sum, v[column], std::abs(sum) * std::max(roundoff, 0x1p-12),
                        key >= row.rule.keys.begin && key < row.rule.keys.end});
  }
}

/// Sorts the readings by assuming that any foreign key comes from the substitution's request and head.
/// Returns false if that leaves one unexplained.
bool sort_readings(std::span<const Reading> readings, bool is_foreign, Substitution& found) {
  for (const Reading& reading : readings) {
    const RequestInputs& source = reading.census->problem.requests[found.request];
    const double other = is_foreign && reading.key < source.kv_len
                             ? source.v.at(reading.key, found.kv_head, reading.column)
                             : 0;
    const std::optional<double> count = reading.own_count();
    const bool replaces = other != 0 && reading.is_near(other);
    if (!count && !replaces && !(other != 0 && reading.is_near(other + reading.own))) return false;
    if (reading.is_visible && (replaces || count == 0)) found.missed.push_back(reading.key);
    if (replaces || !count || *count > (reading.is_visible ? 1 : 0)) found.instead.push_back(reading.key);
  }
  for (std::vector<std::int64_t>* keys : {&found.missed, &found.instead}) std::ranges::sort(*keys);
  return !found.missed.empty() && !found.instead.empty();
}

std::string keys_text(const std::vector<std::int64_t>& keys) {
  std::map<std::int64_t, bool> numbers;
  for (const std::int64_t key : keys) {
    numbers[key] = true;
    numbers.try_emplace(key + 1, false);
  }
  return runs_text("key", numbers);
}

std::optional<Substitution> substitution_in(std::span<const Evidence> censuses, const RowId& id) {
  const Problem& problem = censuses.front().problem;
  const RowRule rule = stated_row(problem, id).rule;
  if (rule.slope != 0 || rule.bias_gain != 0 || rule.sink != -kInfinity) return std::nullopt;
  std::vector<Reading> readings;
  for (const Evidence& census : censuses) add_readings(census, id, readings);

  std::vector<Substitution> sources{{.row = id, .request = id.request, .kv_head = rule.kv_head}};
  for (int other = 0; other < kMostSources; ++other) {
    if (other != id.request && other < std::ssize(problem.requests))
      sources.push_back({.row = id, .request = other, .kv_head = rule.kv_head});
    if (other != rule.kv_head && other < problem.semantics.heads.kv)
      sources.push_back({.row = id, .request = id.request, .kv_head = other});
  }
  for (Substitution& found : sources) {
    if (!sort_readings(readings, &found != sources.data(), found)) continue;
    const std::string whose = found.request != id.request     ? fmt::format(" of request {}", found.request)
                              : found.kv_head != rule.kv_head ? fmt::format(" of KV head {}", found.kv_head)
                                                              : "";
    found.text =
        fmt::format("{} reads the V of {}{} in place of {}", row_text(problem, id), keys_text(found.instead),
                    whose, found.missed == found.instead ? "its own" : keys_text(found.missed));
    return found;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Substitution> find_substitution(std::span<const Evidence> censuses) {
  for (const Evidence& census : censuses) {
    if (const std::optional<RowId> id = JudgedCall(census, 1).residual().first_wrong)
      return substitution_in(censuses, *id);
  }
  return std::nullopt;
}

}  // namespace attnfuzz::oracle
