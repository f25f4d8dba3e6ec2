#include "oracle/attention/causes/weights.hpp"

#include <fmt/format.h>

#include <numeric>

#include "oracle/attention/causes/cached_row.hpp"
#include "oracle/attention/causes/where.hpp"
#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/statistical/row_test.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle {
namespace {

using Vector = std::vector<double>;

constexpr std::int64_t kShownKeys = 128;
constexpr double kWeightSlack = 1.05;

/// Keeps the run of keys around the one whose weight differs most.
Weights shown(std::string row, WeightSource source, const std::vector<float>& expected,
              const std::vector<float>& actual) {
  std::int64_t centre = 0;
  float most = 0;
  for (std::int64_t key = 0; key < std::ssize(expected); ++key) {
    const float size = std::abs(expected[key] - (actual.empty() ? 0 : actual[key]));
    if (size > most) std::tie(centre, most) = std::pair(key, size);
  }
  const std::int64_t count = std::min(std::ssize(expected), kShownKeys);
  const std::int64_t first = std::clamp<std::int64_t>(centre - count / 2, 0, std::ssize(expected) - count);
  const auto part = [&](const std::vector<float>& all) {
    return all.empty() ? all : std::vector(all.begin() + first, all.begin() + first + count);
  };
  return {std::move(row), source, first, part(expected), part(actual)};
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Subtracts from `vector` its component along each vector of the orthonormal `basis`, and returns them.
Vector project_out(const std::vector<Vector>& basis, Vector& vector) {
  Vector parts;
  for (const Vector& unit : basis) {
    parts.push_back(dot(unit, vector));
    for (std::size_t c = 0; c < vector.size(); ++c) vector[c] -= parts.back() * unit[c];
  }
  return parts;
}

/// Solves for a row's weights by least squares, with Gram-Schmidt. The result is empty if the V vectors are
/// nearly dependent, or if no combination of them is close to the output.
std::vector<float> solved(const JudgedCall& call, const RowId& id) {
  const RequestInputs& request = call.evidence().problem.requests[id.request];
  const int size = call.heads().v_size;
  if (4 * request.kv_len > 3 * std::int64_t{size}) return {};
  std::vector<float> stored(size);
  std::vector<Vector> basis;
  std::vector<Vector> triangle;
  for (std::int64_t key = 0; key < request.kv_len; ++key) {
    read_vector(request.v, key, id.head / call.heads().group(), stored);
    Vector v(stored.begin(), stored.end());
    const double before = dot(v, v);
    triangle.push_back(project_out(basis, v));
    if (!(dot(v, v) > before / 25)) return {};
    const double length = triangle.back().emplace_back(std::sqrt(dot(v, v)));
    for (double& element : v) element /= length;
    basis.push_back(std::move(v));
  }
  Vector out = output_row(call.evidence().problem, call.evidence().outputs, id);
  const double before = dot(out, out);
  Vector weights = project_out(basis, out);
  if (!(dot(out, out) <= before / 10)) return {};
  for (std::int64_t key = request.kv_len; key-- > 0;) {
    weights[key] /= triangle[key][key];
    for (std::int64_t earlier = 0; earlier < key; ++earlier)
      weights[earlier] -= triangle[key][earlier] * weights[key];
  }
  for (double& weight : weights) weight /= request.descales.of(id.head / call.heads().group()).v;
  return {weights.begin(), weights.end()};
}

enum class Seen { unknown, right, also, missed, otherwise };

struct ReadRow {
  std::vector<float> weights;
  std::vector<Seen> keys;
  bool are_weights = true;
  /// The range of the probed weights divided by the exact ones, among the keys that matter.
  double least_ratio = kInfinity;
  double most_ratio = 0;
};

ReadRow read_row(const JudgedCall& call, std::span<const JudgedCall> probes, const RowId& id) {
  const std::int64_t kv_len = call.evidence().problem.requests[id.request].kv_len;
  ReadRow row{std::vector<float>(kv_len, NAN), std::vector(kv_len, Seen::unknown)};
  const float descale =
      call.evidence().problem.requests[id.request].descales.of(id.head / call.heads().group()).v;
  double sum = 0;
  std::vector<float> v(call.heads().v_size);
  for (const JudgedCall& probe : probes) {
    const OwnedAnswer answer = probe.answer({}, id);
    std::vector<float> got(v.size());
    read_vector(probe.evidence().outputs[id.request].out, id.row, id.head, got);
    for (std::int64_t key = 0; key < kv_len; ++key) {
      read_vector(probe.evidence().problem.requests[id.request].v, key, id.head / call.heads().group(), v);
      const std::size_t c = std::find_if(v.begin(), v.end(), [](float x) { return x != 0; }) - v.begin();
      if (c == v.size()) continue;
      const Element& exact = answer.out[c];
      row.weights[key] = got[c] / (v[c] * descale);
      row.keys[key] = exact.admits(got[c]) ? Seen::right
                      : exact.value == 0   ? Seen::also
                      : got[c] == 0        ? Seen::missed
                                           : Seen::otherwise;
      row.are_weights = row.are_weights && row.weights[key] >= 0;
      sum += row.weights[key];
      if (exact.value > 16 * exact.bound) {
        row.least_ratio = std::min(row.least_ratio, got[c] / exact.value);
        row.most_ratio = std::max(row.most_ratio, got[c] / exact.value);
      }
      got[c] = 0;
    }
    row.are_weights = row.are_weights && std::all_of(got.begin(), got.end(), [](float x) { return x == 0; });
  }
  row.are_weights = row.are_weights && sum <= kWeightSlack;
  return row;
}

/// Describes the keys whose probed weights are wrong. The result is empty if there are none.
std::string difference(const ReadRow& row) {
  const auto keys = [&](Seen how) {
    std::map<std::int64_t, bool> numbers;
    for (std::int64_t key = 0; key < std::ssize(row.keys); ++key) numbers[key] = row.keys[key] == how;
    return runs_text("key", numbers);
  };
  const std::string also = keys(Seen::also);
  const std::string missed = keys(Seen::missed);
  if (!also.empty()) return "also sees " + also + (missed.empty() ? "" : ", and misses " + missed);
  if (!missed.empty()) return "misses " + missed;
  const std::string otherwise = keys(Seen::otherwise);
  if (row.least_ratio <= row.most_ratio && row.most_ratio - row.least_ratio < (1 - row.most_ratio) / 8) {
    return fmt::format(
        "has the right weights times {:.3g}, as if its denominator had a term that belongs to no key",
        row.most_ratio);
  }
  return otherwise.empty() ? "" : "sees the right keys, but has the wrong weight on " + otherwise;
}

}  // namespace

Weights inferred_weights(const JudgedCall& call, const Hypothesis* cause) {
  const RowId id = *call.residual().first_wrong;
  CachedRow row(call, id, {});
  return shown(row_text(call.evidence().problem, id),
               cause != nullptr ? WeightSource::cause : WeightSource::solved, row.weights({}),
               cause != nullptr ? row.weights(*cause) : solved(call, id));
}

void read_back(const JudgedCall& call, std::span<const JudgedCall> probes, Explanation& explanation) {
  const Problem& problem = call.evidence().problem;
  const RowId first = *call.residual().first_wrong;
  const ReadRow row = read_row(call, probes, first);
  if (row.keys.empty()) return;
  const std::string name = row_text(problem, first);
  if (!row.are_weights) {
    explanation.keys = {name +
                        " is not a weighted average of its own keys' V, so its weights could not be read"};
    return;
  }
  explanation.weights =
      shown(name, WeightSource::probed, CachedRow(call, first, {}).weights({}), row.weights);
  const std::string words = difference(row);
  explanation.keys = {name + " " + (words.empty() ? "has the right weights under probe values" : words)};

  // Also report the last wrong row, which shows whether the affected keys move with the row or stay fixed.
  const std::span<const float> ratios = call.ratios();
  const RowId last = call.id_at(
      ratios.rend() - std::find_if(ratios.rbegin(), ratios.rend(), [](float r) { return r > 1; }) - 1);
  if (last.request != first.request || last.row != first.row) {
    const ReadRow other = read_row(call, probes, last);
    if (other.are_weights && !difference(other).empty())
      explanation.keys.push_back(row_text(problem, last) + " " + difference(other));
  }
  if (const auto unknown = std::count(row.keys.begin(), row.keys.end(), Seen::unknown); unknown > 0) {
    explanation.keys.push_back(fmt::format("{} of {} were probed",
                                           with_commas(std::ssize(row.keys) - unknown),
                                           counted(std::ssize(row.keys), "key")));
  }
}

}  // namespace attnfuzz::oracle
