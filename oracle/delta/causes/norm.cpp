// Other ways to normalise Q and K.
#include <fmt/format.h>

#include <numbers>
#include <numeric>
#include <utility>

#include "oracle/delta/causes/fitted.hpp"
#include "support/stable_sort.hpp"

namespace attnfuzz::oracle::linear {
namespace {

using Normalise = std::function<void(std::span<double> row)>;

Reading normalised_by(const Normalise& normalise, const Problem& problem, HeadId id) {
  const Sequence& sequence = problem.sequences[id.sequence];
  Head head = read_head(problem, sequence, id.head);
  for (const auto& [rows, stored] : {std::pair{&head.q, &problem.q}, {&head.k, &problem.k}}) {
    for (int t = 0; t < head.tokens(); ++t) {
      const std::span row((*rows)[t], rows->columns());
      for (int c = 0; c < rows->columns(); ++c)
        row[c] = stored->at(sequence.first + t, id.head / problem.heads.group(), c);
      normalise(row);
    }
  }
  Results results = follow(head);
  return {std::move(head), std::move(results)};
}

double sum_of_squares(std::span<const double> row) {
  return std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
}

/// A place for the epsilon.
struct NormForm {
  const char* text;
  double (*divisor)(double squares, double epsilon);

  Normalise with(double epsilon) const {
    return [of = divisor, epsilon](std::span<double> row) {
      const double by = of(sum_of_squares(row), epsilon);
      for (double& value : row) value /= by;
    };
  }
};

constexpr std::array<NormForm, 3> kNormForms{
    {{"sqrt(sum + {:g})", [](double squares, double epsilon) { return std::sqrt(squares + epsilon); }},
     {"sqrt(sum) + {:g}", [](double squares, double epsilon) { return std::sqrt(squares) + epsilon; }},
     {"max(sqrt(sum), {:g})",
      [](double squares, double epsilon) { return std::max(std::sqrt(squares), epsilon); }}}};

struct FittedEpsilon {
  NormForm form;
  double epsilon = 0;
  double distance = 0;
};

/// Fits the first head of each call, by a golden-section search over the epsilon's logarithm.
FittedEpsilon fit_epsilon(const NormForm& form, SeenCalls calls) {
  const auto distance_at = [&](double logarithm) {
    double sum = 0;
    for (const SeenCall& call : calls) {
      if (call.heads.empty()) continue;
      const SeenHead& seen = call.heads.front();
      sum += distance_from(
          call, seen, normalised_by(form.with(std::exp(logarithm)), call.problem, seen.id).results, false);
    }
    return sum;
  };
  constexpr double kShare = std::numbers::phi - 1;
  double low = std::log(delta::kNormEpsilon);
  double high = std::log(3.0);
  double left = distance_at(high - kShare * (high - low));
  double right = distance_at(low + kShare * (high - low));
  while (high - low > 1e-3) {
    // A floor below every length changes nothing, so a tie goes to the larger epsilon.
    if (left < right) {
      high = low + kShare * (high - low);
      right = std::exchange(left, distance_at(high - kShare * (high - low)));
    } else {
      low = high - kShare * (high - low);
      left = std::exchange(right, distance_at(low + kShare * (high - low)));
    }
  }
  return {form, std::exp((low + high) / 2), left};
}

/// The roundest comes first.
std::vector<double> round_numbers_near(double value) {
  std::vector<double> near;
  if (const double power = std::pow(10.0, std::round(std::log10(value))); std::abs(value - power) < power / 4)
    near.push_back(power);
  for (const int decimals : {0, 1, 2}) {
    const double unit = std::pow(10.0, std::floor(std::log10(value)) - decimals);
    near.push_back(std::round(value / unit) * unit);
  }
  return near;
}

/// Which steps of a norm are rounded to Q's type.
struct NormSteps {
  bool rounds_sum = false;  ///< Each square, their sum, and the sum with the epsilon.
  enum class Factor { exact, root, inverse_root } rounded = Factor::exact;
  bool rounds_result = false;

  void apply(Dtype dtype, std::span<double> row) const {
    const auto round_if = [dtype](bool applies, double value) -> double {
      return applies ? round_to(dtype, static_cast<float>(value)) : value;
    };
    double squares = 0;
    for (const double value : row) squares += round_if(rounds_sum, value * value);
    const double root = std::sqrt(round_if(rounds_sum, round_if(rounds_sum, squares) + delta::kNormEpsilon));
    const double factor =
        round_if(rounded == Factor::inverse_root, 1 / round_if(rounded == Factor::root, root));
    for (double& value : row) value = round_if(rounds_result, value * factor);
  }
};

bool is_reproduced_by_a_narrow_norm(const SeenCall& call) {
  using enum NormSteps::Factor;
  const SeenHead& seen = call.heads.front();
  for (const bool rounds_result : {true, false}) {
    for (const bool rounds_sum : {true, false}) {
      for (const NormSteps::Factor rounded : {inverse_root, root, exact}) {
        const NormSteps steps{rounds_sum, rounded, rounds_result};
        const auto normalise = [&](std::span<double> row) { steps.apply(call.problem.q.dtype, row); };
        if (reproduces(call, seen, normalised_by(normalise, call.problem, seen.id).results)) return true;
      }
    }
  }
  return false;
}

}  // namespace

void find_norm_epsilon(SeenCalls calls, Explanation& explanation) {
  if (!calls.front().problem.rule.l2norm) return;
  std::vector<FittedEpsilon> fitted;
  for (const NormForm& form : kNormForms) {
    fitted.push_back(fit_epsilon(form, calls));
    if (!std::isfinite(fitted.back().distance)) return;
  }
  stable_sort_by(fitted, [](const FittedEpsilon& one) { return one.distance; });
  for (const FittedEpsilon& one : fitted) {
    for (const double epsilon : round_numbers_near(one.epsilon)) {
      const auto read = [&](const Problem& problem, HeadId id) {
        return normalised_by(one.form.with(epsilon), problem, id);
      };
      if (!fits({.read = read}, calls)) continue;
      return explanation.causes.push_back(
          {{{"norm_epsilon"}},
           fmt::format(
               "the L2 norm's epsilon is too large: it divides by about {}, and not by sqrt(sum + 1e-6)",
               fmt::format(fmt::runtime(one.form.text), epsilon))});
    }
  }
}

void find_narrow_norm(SeenCalls calls, Explanation& explanation) {
  const Problem& problem = calls.front().problem;
  if (!problem.rule.l2norm || problem.rounding.narrow_norm || problem.q.dtype == Dtype::fp32 ||
      !is_reproduced_by_a_narrow_norm(calls.front()) ||
      !passes_with(calls, [](Problem& wider) { wider.rounding.narrow_norm = true; }))
    return;
  explanation.consistent_with.push_back(
      {{{"narrow_norm"}},
       fmt::format(R"(Q and K are normalised in {}. If that is meant, declare "narrow_norm")",
                   name_of(problem.q.dtype))});
}

}  // namespace attnfuzz::oracle::linear
