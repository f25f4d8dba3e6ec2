// Finds the initial state from which a head's results would be right. They are linear in it.
#include "oracle/answer.hpp"
#include "oracle/delta/causes/fitted.hpp"
#include "oracle/rounding.hpp"

namespace attnfuzz::oracle::linear {
namespace {

/// The output, with the rows of each state below it.
Matrix stacked(const Results& results) {
  const int height = results.states.empty() ? 0 : results.states.front().rows();
  Matrix all(results.out.rows() + height * static_cast<int>(results.states.size()), results.out.columns());
  all.set_rows(0, results.out);
  for (int n = 0; n < std::ssize(results.states); ++n)
    all.set_rows(results.out.rows() + n * height, results.states[n]);
  return all;
}

/// One over the length of each row. As in the comparison, no row counts as far shorter than the usual one.
Matrix inverse_lengths(const Matrix& rows) {
  const Matrix squares = row_squares(rows);
  double least = 0x1p-38;
  for (const double sum : squares.all()) least += sum / (256.0 * rows.rows());
  return each([&](double sum) { return 1 / std::sqrt(std::max(sum, least)); }, squares);
}

struct FittedStart {
  // The largest error of a row, relative to its length.
  double error_before = 0;
  double error_after = 0;
  int spare_rows = 0;  ///< The rows of the results, less the K that a start can match whatever they hold.
};

FittedStart fit_start(const Head& head, const Results& got) {
  const int size = head.k.columns();
  Results weights{inverse_lengths(got.out)};
  for (const Matrix& state : got.states) weights.states.push_back(inverse_lengths(state));
  const Matrix weight = stacked(weights);
  const Matrix errors = scaled_rows(weight, stacked(got) - stacked(follow(head)));
  // Without values, column i of the results is what row i of the start contributes.
  Head unit = head;
  unit.v = {head.tokens(), size};
  unit.start = identity(size);
  const Matrix shares = scaled_rows(weight, stacked(follow(unit)));
  const Matrix normal = shares.transposed() * shares;
  // This keeps the start small where the decay has left no trace of it.
  const double damping = 1e-8 * std::ranges::max(normal.all()) + 0x1p-500;
  const Matrix start = solve_definite(normal + damping * identity(size), shares.transposed() * errors);
  const auto largest = [](const Matrix& rows) {
    double most = 0;
    const Matrix squares = row_squares(rows);
    for (const double sum : squares.all()) most = std::isnan(sum) ? kInfinity : std::max(most, sum);
    return std::sqrt(most);
  };
  return {largest(errors), largest(errors - shares * start), errors.rows() - size};
}

}  // namespace

void find_unknown_start(SeenCalls calls, Explanation& explanation) {
  const Problem& problem = calls.front().problem;
  // The fit spreads each rounding over other elements, so they cannot be held to their own bounds.
  const double tolerance = 8 * std::max(unit_roundoff(problem.q.dtype), kTf32Cut);
  double worst_error = 0;
  int spare_rows = 0;
  for (const SeenCall& call : calls) {
    for (const SeenHead& seen : call.heads) {
      if (!seen.is_wrong()) break;
      if (call.sequence_of(seen).initial.data != nullptr) return;
      const FittedStart fitted = fit_start(call.inputs_of(seen), seen.got);
      if (!(fitted.error_after <= tolerance)) return;
      worst_error = std::max(worst_error, fitted.error_before);
      spare_rows = std::max(spare_rows, fitted.spare_rows);
    }
  }
  if (worst_error < 4 * tolerance) return;
  const Cause cause{{{"unknown_start"}},
                    "a sequence that has no initial state starts from one that is not zeros"};
  if (spare_rows >= std::max(8, problem.heads.k_size / 4)) {
    explanation.causes.push_back(cause);
  } else if (calls.size() == 1) {
    explanation.nearest = {cause.departures,
                           cause.text + ". That fits, but the call is too short to confirm it"};
  }
}

}  // namespace attnfuzz::oracle::linear
