// The usual mistakes in a merge kernel. One is reported as a cause only if it explains every element.
#include <fmt/core.h>

#include <numbers>

#include "oracle/merge/row.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle {
namespace {

// clang-format off
enum class MergeFault {
  both_empty_nan, plus_infinity_not_empty, empty_output_read, empty_lse_sign, lse_base, result_lse_base,
  weights_swapped, equal_weights, not_normalised, lse_is_maximum, no_maximum, lse_transposed,
  parts_lse_transposed, result_lse_transposed
};
constexpr auto names(MergeFault) {
  return std::array{"both_empty_nan", "plus_infinity_not_empty", "empty_output_read", "empty_lse_sign",
                    "lse_base", "result_lse_base", "weights_swapped", "equal_weights", "not_normalised",
                    "lse_is_maximum", "no_maximum", "lse_transposed", "parts_lse_transposed",
                    "result_lse_transposed"};
}
// clang-format on
using MergeFaults = EnumSet<MergeFault>;

std::string words_for(MergeFault fault, const Merged& merged) {
  const char* base = merged.conventions.lse_base == LseBase::e ? "2, not e" : "e, not 2";
  const char* axes = merged.lse_layout == LseLayout::ht ? "[tokens, heads], not [heads, tokens]"
                                                        : "[heads, tokens], not [tokens, heads]";
  switch (fault) {
    case MergeFault::both_empty_nan:
      return "two empty parts merge to NaN, as -inf minus -inf, or 0 / 0, would give";
    case MergeFault::plus_infinity_not_empty: return "a log-sum-exp of +inf is not read as an empty part";
    case MergeFault::empty_output_read:
      return "an empty part's output is read: multiplied by a weight of zero, or copied where both are empty";
    case MergeFault::empty_lse_sign: return "two empty parts give an infinite log-sum-exp of the wrong sign";
    case MergeFault::lse_base: return fmt::format("the log-sum-exps are taken to be in base {}", base);
    case MergeFault::result_lse_base: return fmt::format("the merged log-sum-exp is in base {}", base);
    case MergeFault::weights_swapped: return "the weights are swapped: each part gets the other's";
    case MergeFault::equal_weights: return "the parts are averaged, whatever their log-sum-exps";
    case MergeFault::not_normalised: return "the weights are not divided by their sum";
    case MergeFault::lse_is_maximum: return "the merged log-sum-exp is only the larger of the two";
    case MergeFault::no_maximum:
      return "no maximum is subtracted, so the exponentials overflow or underflow fp32";
    case MergeFault::lse_transposed: return fmt::format("the log-sum-exps are indexed as {}", axes);
    case MergeFault::parts_lse_transposed: return fmt::format("the parts' log-sum-exps are read as {}", axes);
    case MergeFault::result_lse_transposed: break;
  }
  return fmt::format("the merged log-sum-exp is written as {}", axes);
}

/// Reads the log-sum-exp that a kernel would read for this row if it swapped the token and head axes.
double transposed_lse(const Merged& merged, const TensorView& lse, std::int64_t token, int head) {
  if (merged.lse_layout == LseLayout::ht) {
    const std::int64_t place = token * merged.heads + head;
    return lse.at(place % merged.tokens, place / merged.tokens, 0);
  }
  const std::int64_t place = head * merged.tokens + token;
  return lse.at(place / merged.heads, place % merged.heads, 0);
}

/// One row, as a kernel with the given faults would compute it.
class MisreadRow {
 public:
  MisreadRow(const Merged& merged, MergeFaults faults, std::int64_t token, int head)
      : faults_(faults),
        conventions_(merged.conventions),
        dtype_(merged.result.out.dtype),
        has_lse_(merged.result.lse.data != nullptr),
        a_(read_row(merged.a, token, head, merged.size)),
        b_(read_row(merged.b, token, head, merged.size)),
        got_(read_row(merged.result, token, head, merged.size)) {
    if (has(MergeFault::lse_transposed) || has(MergeFault::parts_lse_transposed)) {
      a_.lse = transposed_lse(merged, merged.a.lse, token, head);
      b_.lse = transposed_lse(merged, merged.b.lse, token, head);
    }
    if (has_lse_ && (has(MergeFault::lse_transposed) || has(MergeFault::result_lse_transposed)))
      got_.lse = transposed_lse(merged, merged.result.lse, token, head);
    if (has(MergeFault::lse_base)) conventions_.lse_base = is_natural() ? LseBase::two : LseBase::e;
    if (has(MergeFault::result_lse_base)) got_.lse *= is_natural() ? std::numbers::ln2 : std::numbers::log2e;
    if (has(MergeFault::empty_lse_sign) && std::isinf(got_.lse)) got_.lse = -got_.lse;
  }

  bool fits() const {
    const bool both_empty = a_.is_empty() && b_.is_empty();
    if (has(MergeFault::plus_infinity_not_empty) && std::max(a_.lse, b_.lse) == kInfinity)
      return is_lost_or_from(a_.lse == kInfinity ? a_ : b_) && (!has_lse_ || !std::isfinite(got_.lse));
    if (has(MergeFault::both_empty_nan) && both_empty) {
      const auto fits_nan = [](double got) { return std::isnan(got) || got == 0; };
      return std::ranges::all_of(got_.values, fits_nan) &&
             (!has_lse_ || std::isnan(got_.lse) || answer_for(a_, b_).lse.admits(got_.lse));
    }
    const OwnedAnswer answer = misread_answer();
    if (has(MergeFault::no_maximum) && !both_empty) {
      if (const auto verdict = fits_without_maximum(answer)) return *verdict;
    }
    for (std::size_t c = 0; c < got_.values.size(); ++c) {
      if (!fits_column(answer.out[c], c)) return false;
    }
    return !has_lse_ || answer.lse.admits(got_.lse);
  }

 private:
  bool has(MergeFault fault) const { return faults_.has(fault); }
  bool is_natural() const { return conventions_.lse_base == LseBase::e; }
  double top() const { return a_.is_empty() ? b_.lse : b_.is_empty() ? a_.lse : std::max(a_.lse, b_.lse); }
  double in_base_2(double lse) const { return is_natural() ? lse * std::numbers::log2e : lse; }
  OwnedAnswer answer_for(const PartRow& a, const PartRow& b) const {
    return merge_answer(a, b, conventions_, dtype_);
  }

  bool is_lost_or_from(const PartRow& part) const {
    for (std::size_t c = 0; c < part.values.size(); ++c) {
      if (std::isfinite(got_.values[c]) && got_.values[c] != round_to(dtype_, part.values[c])) return false;
    }
    return true;
  }

  OwnedAnswer misread_answer() const {
    OwnedAnswer answer = answer_for(a_, b_);
    PartRow a = a_;
    PartRow b = b_;
    if (has(MergeFault::weights_swapped)) std::swap(a.lse, b.lse);
    if (has(MergeFault::equal_weights)) a.lse = b.lse = 0;
    if (!a_.is_empty() && !b_.is_empty()) {
      const double sum = 1 + std::exp2(in_base_2(-std::abs(a_.lse - b_.lse)));
      for (std::size_t c = 0; has(MergeFault::not_normalised) && c < a.values.size(); ++c) {
        a.values[c] *= sum;
        b.values[c] *= sum;
      }
      if (has(MergeFault::lse_is_maximum)) answer.lse.value = top();
    }
    answer.out = answer_for(a, b).out;
    return answer;
  }

  /// Returns nothing if the exponentials stay well within fp32's range, since the row must then be correct.
  std::optional<bool> fits_without_maximum(const OwnedAnswer& answer) const {
    double largest = 1;
    for (std::size_t c = 0; c < a_.values.size(); ++c)
      largest = std::max({largest, std::abs(a_.values[c]), std::abs(b_.values[c])});
    const double power = in_base_2(top());
    // In and near the subnormal range the weights lose precision gradually, so accept any result.
    if (power > -150 && power < -100) return true;
    if (power >= -100 && power + std::log2(largest) < 126) return std::nullopt;
    const bool is_lost = power <= -150 || power > 128;
    const auto fits_lost = [&](const Element& element, double got) {
      return !std::isfinite(got) || got == 0 || (!is_lost && element.admits(got)) ||
             element.bound == kInfinity;
    };
    for (std::size_t c = 0; c < got_.values.size(); ++c) {
      if (!fits_lost(answer.out[c], got_.values[c])) return false;
    }
    return !has_lse_ || !std::isfinite(got_.lse) || answer.lse.admits(got_.lse);
  }

  bool fits_column(const Element& element, std::size_t c) const {
    const double got = got_.values[c];
    if (element.admits(got)) return true;
    if (!has(MergeFault::empty_output_read)) return false;
    const auto shows = [&](const PartRow& part) {
      if (!part.is_empty()) return false;
      if (!std::isfinite(part.values[c])) return !std::isfinite(got);
      return a_.is_empty() && b_.is_empty() && got == round_to(dtype_, part.values[c]);
    };
    return shows(a_) || shows(b_);
  }

  MergeFaults faults_;
  Conventions conventions_;
  Dtype dtype_;
  bool has_lse_;
  PartRow a_;
  PartRow b_;
  PartRow got_;
};

bool fits_every_row(std::span<const Merged> evidence, MergeFaults faults) {
  for (const Merged& merged : evidence) {
    if (merged.has_unwritten) return false;
    for (std::int64_t token = 0; token < merged.tokens; ++token) {
      for (int head = 0; head < merged.heads; ++head) {
        if (!MisreadRow(merged, faults, token, head).fits()) return false;
      }
    }
  }
  return true;
}

/// Returns the single faults that match every row or, if none does, the pairs that do.
std::vector<Cause> merge_causes(std::span<const Merged> evidence) {
  std::vector<Cause> causes;
  const auto consider = [&](MergeFaults faults) {
    // If the result has no log-sum-exp, this fault is the same as lse_transposed.
    if (faults.has(MergeFault::parts_lse_transposed) && evidence.front().result.lse.data == nullptr) return;
    if (!fits_every_row(evidence, faults)) return;
    Cause& cause = causes.emplace_back();
    for (const MergeFault fault : faults.members()) {
      cause.departures.push_back({std::string(name_of(fault))});
      cause.text += (cause.text.empty() ? "" : ", and ") + words_for(fault, evidence.front());
    }
  };
  for (const MergeFault fault : every<MergeFault>()) consider({fault});
  if (!causes.empty()) return causes;
  for (const MergeFault first : every<MergeFault>()) {
    for (const MergeFault second : every<MergeFault>()) {
      if (first < second) consider({first, second});
    }
  }
  return causes;
}

/// Describes the wrong tokens, heads and columns, and counts the wrong rows by their number of empty parts.
std::vector<std::string> where_merge_is_wrong(const Merged& merged) {
  struct Range {
    std::int64_t first = INT64_MAX;
    std::int64_t last = -1;

    void add(std::int64_t index) { *this = {std::min(first, index), std::max(last, index)}; }
    std::string text(const char* noun) const {
      return first == last ? fmt::format("{} {}", noun, first)
                           : fmt::format("{}s {} to {}", noun, first, last);
    }
  };
  Range tokens;
  Range heads;
  Range columns;
  bool in_lse = false;
  std::array<std::int64_t, 3> rows{};
  std::array<std::int64_t, 3> wrong{};
  for (std::int64_t token = 0; token < merged.tokens; ++token) {
    for (int head = 0; head < merged.heads; ++head) {
      const PartRow a = read_row(merged.a, token, head, merged.size);
      const PartRow b = read_row(merged.b, token, head, merged.size);
      const PartRow got = read_row(merged.result, token, head, merged.size);
      const OwnedAnswer answer = merge_answer(a, b, merged.conventions, merged.result.out.dtype);
      bool is_wrong = merged.result.lse.data != nullptr && !answer.lse.admits(got.lse);
      in_lse = in_lse || is_wrong;
      for (int c = 0; c < merged.size; ++c) {
        if (answer.out[c].admits(got.values[c])) continue;
        columns.add(c);
        is_wrong = true;
      }
      const int empty_parts = (a.is_empty() ? 1 : 0) + (b.is_empty() ? 1 : 0);
      ++rows.at(empty_parts);
      if (!is_wrong) continue;
      ++wrong.at(empty_parts);
      tokens.add(token);
      heads.add(head);
    }
  }
  if (tokens.last < 0) return {};
  std::vector<std::string> where{fmt::format("{}, {}: {}{}{}", tokens.text("token"), heads.text("head"),
                                             columns.last < 0 ? "" : columns.text("column"),
                                             columns.last >= 0 && in_lse ? " and " : "",
                                             in_lse ? "the log-sum-exp" : "")};
  constexpr std::array kKinds{"no empty part", "one empty part", "two empty parts"};
  for (std::size_t kind = 0; kind < rows.size(); ++kind) {
    if (rows.at(kind) == 0) continue;
    where.push_back(fmt::format("{} of {} with {}", with_commas(wrong.at(kind)),
                                counted(rows.at(kind), "row"), kKinds.at(kind)));
  }
  return where;
}

}  // namespace

Explanation explain_merge(std::span<const Merged> evidence) {
  Explanation explanation{.where = where_merge_is_wrong(evidence.front())};
  if (!explanation.where.empty()) explanation.causes = merge_causes(evidence);
  return explanation;
}

}  // namespace attnfuzz::oracle
