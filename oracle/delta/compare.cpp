#include "oracle/delta/compare.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "oracle/answer.hpp"
#include "oracle/rounding.hpp"
#include "problem/result/cause.hpp"
#include "support/mix_bits.hpp"

namespace attnfuzz::oracle::linear {
namespace {

double root_mean_square(std::span<const double> values) {
  const double sum = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return values.empty() ? 0 : std::sqrt(sum / static_cast<double>(values.size()));
}

/// Compares the output, or one state, row by row.
class RowJudge {
 public:
  /// If `is_copy` is set, the subject has only had to copy the values.
  RowJudge(Output output, Dtype dtype, bool is_copy, const Matrix& exact, const Matrix& got)
      : output_(output),
        largest_(largest_finite(dtype)),
        relative_(is_copy ? 0 : unit_roundoff(dtype) + (output == Output::out ? 4 * kEpsilon : 0)),
        absolute_(is_copy ? 0 : underflow_error(dtype, {}) + kFlushed),
        exact_(exact),
        got_(got),
        least_size_(std::max(0x1p-19, root_mean_square(exact.all()) / 16)) {}

  /// Returns the ratio of each row.
  Matrix judge(const Matrix& bounds, const Matrix* variances, std::size_t snapshot, Compared& found) const {
    return Matrix::of(exact_.rows(), 1, [&](int row, int) {
      std::optional<Mismatch> mismatch;
      const double ratio = judge_row(
          row, bounds[row], variances != nullptr ? (*variances)[row][0] : kInfinity, mismatch, found);
      if (mismatch && (!found.mismatch || (found.mismatch->excess && !mismatch->excess))) {
        found.mismatch = mismatch;
        found.snapshot = snapshot;
      }
      return ratio;
    });
  }

 private:
  Element element_of(double value, double bound, double row_size) const {
    const double size = std::abs(value) + bound;
    if (!(size < largest_)) return {value, kInfinity, false};
    const double total = bound + relative_ * size + absolute_;
    return {value, total, 2 * total <= std::max(std::abs(value), row_size)};
  }

  double judge_row(int row, const double* bounds, double variance, std::optional<Mismatch>& mismatch,
                   Compared& found) const {
    const int columns = exact_.columns();
    const double exact_size = root_mean_square({exact_[row], static_cast<std::size_t>(columns)});
    const double row_size = std::max(least_size_, exact_size);
    Tally tally;
    double ratio = 0;
    double squares = 0;
    Mismatch worst{.output = output_, .row = row};
    double worst_error = 0;
    for (int c = 0; c < columns; ++c) {
      const Element element = element_of(exact_[row][c], bounds[c], row_size);
      const double got = got_[row][c];
      const double error = std::isnan(element.error(got)) ? kInfinity : element.error(got);
      const Mismatch here{output_, 0, row, 0, c, got, element.value, element.bound};
      if (!count_in(tally, element, got) && !mismatch) mismatch = here;
      if (error > 0 && element.bound < kInfinity) ratio = std::max(ratio, error / element.bound);
      if (error > worst_error) worst = here;
      worst_error = std::max(worst_error, error);
      squares += error * error;
    }

    const double deviation =
        std::sqrt(variance / columns + std::pow(relative_ * exact_size, 2) + absolute_ * absolute_);
    if (deviation > 0 && kDeviations * deviation + exact_size * std::sqrt(columns) < largest_) {
      const double error = std::sqrt(squares / columns);
      found.worst_deviation = std::max(found.worst_deviation, error / deviation);
      ratio = std::max(ratio, error / deviation / kDeviations);
      if (error > kDeviations * deviation && !mismatch) {
        // The test counts each rounding at its largest, and a real one is about 0.4 of that.
        worst.excess = Excess{error, 0.4 * deviation, kDeviations * deviation};
        mismatch = worst;
        ++tally.wrong;
      }
      if (2 * kDeviations * deviation <= row_size) {
        tally.by_statistics = std::exchange(tally.not_judged, 0);
        tally.judged = columns;
      }
    }
    found.tally += tally;
    return mismatch || tally.judged > 0 ? ratio : ErrorMap::kNotJudged;
  }

  Output output_;
  double largest_;
  double relative_;
  double absolute_;
  const Matrix& exact_;
  const Matrix& got_;
  double least_size_;  ///< A row that is smaller than this need only be shown to be small.
};

Compared compare_under(const Allowance& allowance, const Problem& problem, const Sequence& sequence,
                       const Results& exact, const Results& got) {
  const std::optional<Results>& variance = allowance.variance;
  Compared found;
  found.ratios.out = RowJudge(Output::out, problem.out.dtype, false, exact.out, got.out)
                         .judge(allowance.bound.out, variance ? &variance->out : nullptr, 0, found);
  for (std::size_t n = 0; n < sequence.snapshots.size(); ++n) {
    const Snapshot& snapshot = sequence.snapshots[n];
    const bool is_copy = snapshot.after == 0 &&
                         (sequence.initial.data == nullptr || sequence.initial.dtype == snapshot.state.dtype);
    found.ratios.states.push_back(
        RowJudge(Output::state, snapshot.state.dtype, is_copy, exact.states[n], got.states[n])
            .judge(allowance.bound.states[n], variance ? &variance->states[n] : nullptr, n, found));
  }
  return found;
}

bool has_non_finite_output(const Problem& problem, const Sequence& sequence, int head) {
  for (std::int64_t token = sequence.first; token < sequence.first + sequence.length; ++token) {
    for (int c = 0; c < problem.heads.v_size; ++c) {
      if (!std::isfinite(problem.out.at(token, head, c))) return true;
    }
  }
  return false;
}

}  // namespace

Compared compare(const Problem& problem, const Sequence& sequence, const Head& head, const Results& exact,
                 const Results& got) {
  // A chunked kernel may hand a short sequence to a recurrent one.
  std::vector<int> chunk_sizes;
  if (problem.rounding.algorithm == delta::Algorithm::chunked) chunk_sizes = problem.rounding.chunk_sizes;
  std::optional<Compared> best;
  int whole = 0;
  for (const int size : chunk_sizes) {
    // All sizes that cover the sequence give the same chunk.
    if (size >= head.tokens() && whole++ > 0) continue;
    Compared found = compare_under(chunked_allowance(head, size), problem, sequence, exact, got);
    if (!found.mismatch) return found;
    if (!best || found.tally.wrong < best->tally.wrong) best = std::move(found);
  }
  Compared found = compare_under(recurrent_allowance(head), problem, sequence, exact, got);
  return best && found.mismatch ? *std::move(best) : found;
}

std::vector<HeadId> heads_to_judge(const Problem& problem, std::int64_t budget) {
  const int heads = problem.heads.v;
  const std::int64_t count = std::ssize(problem.sequences) * heads;
  const auto id_of = [&](std::int64_t n) {
    return HeadId{static_cast<std::size_t>(n / heads), static_cast<int>(n % heads)};
  };
  const auto cost_of = [&](const Sequence& sequence) {
    return (sequence.length + 4 * std::ssize(sequence.snapshots) + 2) *
           (problem.heads.k_size * problem.heads.v_size + 256);
  };
  std::int64_t total = 0;
  for (const Sequence& sequence : problem.sequences) total += heads * cost_of(sequence);
  std::vector<HeadId> chosen;
  if (total <= budget) {
    for (std::int64_t n = 0; n < count; ++n) chosen.push_back(id_of(n));
    return chosen;
  }
  // The sample has the last head, and the first one whose output is not finite.
  std::set<std::int64_t> sample{count - 1};
  for (std::int64_t n = 0; n < count && sample.size() == 1; ++n) {
    if (has_non_finite_output(problem, problem.sequences[id_of(n).sequence], id_of(n).head)) sample.insert(n);
  }
  std::int64_t spent = cost_of(problem.sequences.back());
  for (std::uint64_t draw = 0; spent < budget; ++draw) {
    const auto n = static_cast<std::int64_t>(mix_bits(draw * kGoldenStep) % count);
    spent += cost_of(problem.sequences[id_of(n).sequence]);
    sample.insert(n);
  }
  std::ranges::transform(sample, std::back_inserter(chosen), id_of);
  return chosen;
}

}  // namespace attnfuzz::oracle::linear
