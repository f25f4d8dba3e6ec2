#include "oracle/attention/statistical/review.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "oracle/attention/row_index.hpp"
#include "oracle/attention/statistical/row_test.hpp"
#include "oracle/parallel.hpp"

namespace attnfuzz::oracle {
namespace {

/// With fewer keys the worst-case bound is as narrow as the test's limit.
constexpr std::int64_t kFewestKeys = 16;

/// The second stage is about 20 times slower than the fp64 oracle for each (row, key) pair. It takes the most
/// suspect rows first, and stops after this share of the call's pairs, but not before kFewestRows rows.
constexpr double kShareOfPairs = 1.0 / 32;
constexpr std::int64_t kFewestRows = 4;
/// Rows that the bound left unjudged have no other evidence, so they get this many extra multiply-adds.
constexpr double kWorkForEvidence = 0x1p33;
/// In a hurry, the first budget is at most this many pairs, and the second this many multiply-adds.
constexpr double kHurriedPairs = 0x1p15;
constexpr double kHurriedWork = 0x1p25;
/// A request loses that budget once its inconclusive rows outnumber its judged ones by this many.
constexpr std::int64_t kMostInVain = 4;

/// Rows are examined in batches of a fixed size, so that the result does not depend on the thread count.
constexpr std::size_t kBatchRows = 16;

struct Suspect {
  std::int64_t index = 0;
  RowId id;
  double keys = 0;
};

/// `judged` means that the row passed, and that zeros would have failed.
enum class RowResult { judged, not_judged, failed };

RowResult result_under(const std::optional<Allowance>& allowance, std::span<const double> got) {
  if (!allowance) return RowResult::not_judged;
  if (!allowance->admits(got)) return RowResult::failed;
  return allowance->admits(std::vector<double>(got.size())) ? RowResult::not_judged : RowResult::judged;
}

Mismatch mismatch_of(const Allowance& allowance, const RowId& id, std::span<const double> got) {
  const std::vector<double>& exact = allowance.exact();
  std::size_t worst = 0;
  for (std::size_t c = 0; c < got.size(); ++c) {
    if (std::abs(got[c] - exact[c]) > std::abs(got[worst] - exact[worst])) worst = c;
  }
  return {Output::out,
          id.request,
          id.row,
          id.head,
          static_cast<int>(worst),
          got[worst],
          exact[worst],
          allowance.element_limit(worst, got[worst]),
          allowance.excess(got)};
}

class Review {
 public:
  Review(const Problem& problem, std::span<const RequestOutputs> outputs, std::span<RowNote> notes,
         Verdict& verdict)
      : problem_(problem), outputs_(outputs), notes_(notes), verdict_(verdict) {}

  void run(const Method& method) {
    screen();
    if (method.is_hurried) hurry();
    std::ranges::sort(suspects_, std::greater{}, [&](const Suspect& suspect) {
      const double suspicion = notes_[suspect.index].suspicion;
      return std::pair(std::isnan(suspicion) ? kInfinity : suspicion, -suspect.index);
    });
    for (auto next = suspects_.begin(); next != suspects_.end() && !verdict_.mismatch;) {
      std::vector<Suspect> batch;
      for (; next != suspects_.end() && batch.size() < (taken_ > kFewestRows ? kBatchRows : kFewestRows);
           ++next) {
        if (affords(*next)) batch.push_back(*next);
      }
      examine(batch, std::max(method.threads, 1));
    }
    if (!verdict_.mismatch) find_unjudged_request();
  }

 private:
  /// Calls `visit` for each wanted row, with the notes of all its heads.
  void for_each_row(const auto& visit) const {
    const int heads = problem_.semantics.heads.q;
    std::int64_t index = 0;
    for (const RowRange& range : problem_.rows) {
      for (std::int64_t row = range.begin; row < range.end; ++row, index += heads)
        visit(range.request, row, index, notes_.subspan(index, heads));
    }
  }

  void screen() {
    for_each_row([&](std::int64_t request, std::int64_t row, std::int64_t index, std::span<RowNote> notes) {
      const std::int64_t keys = visible(problem_.semantics.options, problem_.requests[request], row).size();
      pairs_left_ += kShareOfPairs * static_cast<double>(keys * std::ssize(notes));
      for (int head = 0; head < std::ssize(notes); ++head) {
        if (notes[head].suspicion <= 1) {
          count_as_judged(notes[head]);
        } else if (keys >= kFewestKeys) {
          suspects_.push_back({index + head, {request, row, head}, static_cast<double>(keys)});
        }
      }
    });
  }

  void count_as_judged(RowNote& note) {
    if (!note.is_even) return;
    verdict_.tally.judged += note.not_judged;
    verdict_.tally.not_judged -= std::exchange(note.not_judged, 0);
  }

  bool lacks_evidence(const Suspect& suspect) const {
    const RowNote& note = notes_[suspect.index];
    return note.is_even && 2 * note.not_judged > problem_.semantics.heads.v_size;
  }

  void hurry() {
    const Heads& heads = problem_.semantics.heads;
    double longest = 1;
    double without_evidence = 0;
    for (const Suspect& suspect : suspects_) {
      longest = std::max(longest, suspect.keys);
      without_evidence += lacks_evidence(suspect) ? suspect.keys * (heads.qk_size + heads.v_size) : 0;
    }
    pairs_left_ = std::min(pairs_left_, kHurriedPairs);
    fewest_rows_ =
        std::clamp<std::int64_t>(static_cast<std::int64_t>(kHurriedPairs / longest), 1, kFewestRows);
    // A budget for only a small share of those rows would leave the call without evidence all the same.
    evidence_left_ = without_evidence <= 8 * kHurriedWork ? kHurriedWork : 0;
  }

  bool affords(const Suspect& suspect) {
    const Heads& heads = problem_.semantics.heads;
    if (taken_ < fewest_rows_ || pairs_left_ > 0) {
      pairs_left_ -= suspect.keys;
    } else if (lacks_evidence(suspect) && evidence_left_ > 0 && in_vain_[suspect.id.request] < kMostInVain) {
      evidence_left_ -= suspect.keys * (heads.qk_size + heads.v_size);
    } else {
      return false;
    }
    ++taken_;
    return true;
  }

  void examine(const std::vector<Suspect>& batch, int threads) {
    std::vector<RowResult> results(batch.size());
    // A row with fewer than 1,024 keys takes under a millisecond, which does not justify starting a thread.
    const int workers =
        batch.empty() || batch.front().keys < 1024 ? 1 : std::min<int>(threads, std::ssize(batch));
    parallel_for(std::ssize(batch), workers, [&](int /*worker*/, std::int64_t n) {
      results[n] = result_under(allowance_for(stated_row(problem_, batch[n].id), Correlation::ignored),
                                output_row(problem_, outputs_, batch[n].id));
    });
    for (std::size_t n = 0; n < batch.size() && !verdict_.mismatch; ++n) {
      const Suspect& suspect = batch[n];
      if (results[n] == RowResult::failed) results[n] = examine_with_correlation(suspect.id);
      if (lacks_evidence(suspect)) in_vain_[suspect.id.request] += results[n] == RowResult::judged ? -1 : 1;
      if (results[n] != RowResult::not_judged) count_as_judged(notes_[suspect.index]);
    }
  }

  RowResult examine_with_correlation(const RowId& id) {
    const std::vector<double> got = output_row(problem_, outputs_, id);
    const std::optional<Allowance> allowance = allowance_for(stated_row(problem_, id), Correlation::measured);
    const RowResult result = result_under(allowance, got);
    if (allowance && result == RowResult::failed) {
      verdict_.mismatch = mismatch_of(*allowance, id, got);
      ++verdict_.tally.wrong;
    }
    return result;
  }

  void find_unjudged_request() {
    std::vector<UnjudgedRequest> requests(problem_.requests.size());
    for_each_row([&](std::int64_t request, std::int64_t, std::int64_t, std::span<const RowNote> notes) {
      UnjudgedRequest& counts = requests[request];
      counts.request = request;
      for (const RowNote& note : notes) {
        counts.elements += problem_.semantics.heads.v_size;
        counts.not_judged += note.not_judged;
        counts.unbounded += note.unbounded;
      }
    });
    const auto found = std::ranges::find_if(
        requests, [](const UnjudgedRequest& counts) { return 2 * counts.not_judged > counts.elements; });
    if (found != requests.end()) verdict_.unjudged = *found;
  }

  const Problem& problem_;
  std::span<const RequestOutputs> outputs_;
  std::span<RowNote> notes_;
  Verdict& verdict_;
  std::vector<Suspect> suspects_;
  std::int64_t taken_ = 0;
  std::int64_t fewest_rows_ = kFewestRows;
  double pairs_left_ = 0;
  double evidence_left_ = kWorkForEvidence;
  std::map<std::int64_t, std::int64_t> in_vain_;  ///< By request.
};

}  // namespace

void review_rows(const Problem& problem, std::span<const RequestOutputs> outputs, std::span<RowNote> notes,
                 const Method& method, Verdict& verdict) {
  Review(problem, outputs, notes, verdict).run(method);
}

}  // namespace attnfuzz::oracle
