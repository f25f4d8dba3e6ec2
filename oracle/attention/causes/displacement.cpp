#include "oracle/attention/causes/displacement.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "oracle/attention/causes/where.hpp"
#include "oracle/attention/statistical/row_test.hpp"

namespace attnfuzz::oracle {
namespace {

/// Fewer distinct values than this could match by chance.
constexpr std::size_t kFewestMatches = 8;
/// The rows that are tried as the source have this many keys in all, and are the nearest ones.
constexpr std::int64_t kSourceKeys = 1 << 17;
constexpr std::int64_t kMostSourceRows = 256;

bool holds(const Element& exact, double got) {
  return exact.bound < std::abs(exact.value) / 8 && exact.admits(got);
}

std::string columns_text(const std::vector<int>& columns, int shift) {
  return fmt::format("columns {} to {}", columns.front() + shift, columns.back() + shift);
}

}  // namespace

std::string displacement_in(const JudgedCall& call) {
  const Problem& problem = call.evidence().problem;
  const RowId id = *call.residual().first_wrong;
  const std::vector<double> got = output_row(problem, call.evidence().outputs, id);
  const std::vector<Element> own = call.answer({}, id).out;
  std::vector<int> wrong;
  std::set<double> values;
  for (int c = 0; c < std::ssize(got); ++c) {
    if (own[c].admits(got[c]) || !std::isnormal(got[c])) continue;
    wrong.push_back(c);
    values.insert(got[c]);
  }
  if (values.size() < kFewestMatches) return "";
  // An exact value near zero has too wide a bound to tell anything, so a few columns need only be admitted.
  const auto come_from = [&](const std::vector<Element>& source, int shift) {
    if (wrong.front() + shift < 0 || wrong.back() + shift >= std::ssize(source)) return false;
    return std::ranges::all_of(wrong, [&](int c) { return source[c + shift].admits(got[c]); }) &&
           2 * std::ranges::count_if(wrong, [&](int c) { return holds(source[c + shift], got[c]); }) >
               std::ssize(wrong);
  };
  for (int shift = 1 - call.heads().v_size; shift < call.heads().v_size; ++shift) {
    if (come_from(own, shift))
      return fmt::format("in {}, {} hold the exact values of {}", row_text(problem, id),
                         columns_text(wrong, 0), columns_text(wrong, shift));
  }
  const std::int64_t rows = std::ssize(call.ratios());
  const std::int64_t count = std::min(
      {rows, kMostSourceRows, kSourceKeys / std::max<std::int64_t>(problem.requests[id.request].kv_len, 1)});
  const std::int64_t first_wrong =
      std::ranges::find_if(call.ratios(), [](float ratio) { return ratio > 1; }) - call.ratios().begin();
  const std::int64_t first = std::clamp<std::int64_t>(first_wrong - count / 2, 0, rows - count);
  for (std::int64_t index = first; index < first + count; ++index) {
    if (const RowId other = call.id_at(index); come_from(call.answer({}, other).out, 0))
      return fmt::format("{} holds the exact output of {}", row_text(problem, id), row_text(problem, other));
  }
  return "";
}

}  // namespace attnfuzz::oracle
