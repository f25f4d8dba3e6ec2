#include "oracle/attention/statistical/allowance.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "oracle/attention/statistical/screen.hpp"
#include "support/simd.hpp"

namespace attnfuzz::oracle {
namespace {

/// The length of a correct row's random error exceeds its limit with a probability below e^-kRarity.
constexpr double kRarity = 32;

double sum_of_squares(std::span<const double> numbers) {
  return std::inner_product(numbers.begin(), numbers.end(), numbers.begin(), 0.0);
}

/// Bounds a symmetric matrix's largest eigenvalue by the 16-norm of all its eigenvalues.
double largest_eigenvalue(std::vector<double> matrix, std::size_t size) {
  for (int squaring = 0; squaring < 3; ++squaring) {
    std::vector<double> square(matrix.size());
    for (std::size_t i = 0; i < size; ++i) {
      for (std::size_t k = 0; k < size; ++k) {
        const double left = matrix[i * size + k];
        for (std::size_t j = 0; j < size; ++j) square[i * size + j] += left * matrix[k * size + j];
      }
    }
    matrix = std::move(square);
  }
  return std::pow(sum_of_squares(matrix), 1.0 / 16);
}

}  // namespace

Allowance::Allowance(const Setting& setting, std::vector<double> exact, Correlation correlation)
    : exact_(std::move(exact)),
      out_roundoff_(roundoff(setting.out, setting.arithmetic)),
      fixed_(exact_.size()),
      variance_(exact_.size()),
      covariance_(correlation == Correlation::measured ? exact_.size() * exact_.size() : 0) {}

// A number that is uniform between -h and h has the variance h^2 / 3.
void Allowance::add_random(std::span<const double> direction) {
  const std::size_t size = direction.size();
  vectorised([&] {
    for (std::size_t c = 0; c < size; ++c) variance_[c] += direction[c] * direction[c] * (1.0 / 3);
    for (std::size_t i = 0; i < size && !covariance_.empty(); ++i) {
      const double left = direction[i] / 3;
      for (std::size_t j = 0; j < i; ++j) covariance_[i * size + j] += left * direction[j];
    }
  });
}

void Allowance::add_random(std::size_t column, double half_width) {
  variance_[column] += half_width * half_width / 3;
}

void Allowance::finish(double gain) {
  const std::size_t size = exact_.size();
  const auto columns = static_cast<double>(size);
  double squares = columns;
  double largest = 1;
  if (!covariance_.empty()) {
    std::vector<double> correlation(size * size);
    for (std::size_t i = 0; i < size; ++i) {
      correlation[i * size + i] = 1;
      for (std::size_t j = 0; j < i; ++j) {
        const double unit = std::sqrt(variance_[i]) * std::sqrt(variance_[j]);
        correlation[i * size + j] = correlation[j * size + i] =
            unit > 0 ? covariance_[i * size + j] / unit : 0;
      }
    }
    squares = sum_of_squares(correlation);
    largest = largest_eigenvalue(std::move(correlation), size);
  }
  // This is the tail inequality of Hsu, Kakade and Zhang for the length of a sub-Gaussian vector.
  residual_limit_ = columns + 2 * std::sqrt(kRarity * squares) + 2 * kRarity * largest;
  common_.scale(gain);
  for (Limits& limits : fixed_) limits.scale(gain);
  for (double& variance : variance_) variance *= gain * gain;

  double variance = 0;
  for (std::size_t i = 0; i < size; ++i) {
    const double share = share_of_factor(i);
    variance += share * share * variance_[i];
    for (std::size_t j = 0; j < i && !covariance_.empty(); ++j)
      variance += 2 * share * share_of_factor(j) * covariance_[i * size + j] * gain * gain;
  }
  factor_limit_ = kDeviations * std::sqrt(std::max(variance, 0.0));
}

double Allowance::share_of_factor(std::size_t column) const {
  return variance_[column] > 0 ? exact_[column] / variance_[column] : 0;
}

bool Allowance::admits_factor(std::span<const double> got) const {
  double too_small = 0;
  double too_large = 0;
  for (std::size_t c = 0; c < got.size(); ++c) {
    const double share = std::abs(share_of_factor(c));
    const double outwards = std::copysign(1.0, exact_[c]);
    const double growth = (got[c] - exact_[c]) * outwards;
    too_small += share * (-growth - common_.below * std::abs(exact_[c]) - fixed_limit(c, got[c], -outwards));
    too_large += share * (growth - common_.above * std::abs(exact_[c]) - fixed_limit(c, got[c], outwards));
  }
  return std::max(too_small, too_large) <= factor_limit_;
}

double Allowance::fixed_limit(std::size_t column, double got, double error) const {
  return fixed_[column].on_side_of(error) + last_rounding(got, out_roundoff_);
}

double Allowance::element_limit(std::size_t column, double got) const {
  const double exact = exact_[column];
  const double error = got - exact;
  return fixed_limit(column, got, error) + common_.on_side_of(exact < 0 ? -error : error) * std::abs(exact) +
         kDeviations * std::sqrt(variance_[column]);
}

double Allowance::residual(std::span<const double> got, double common) const {
  double sum = 0;
  for (std::size_t c = 0; c < got.size(); ++c) {
    const double error = got[c] - (1 + common) * exact_[c];
    const double left = std::abs(error) - fixed_limit(c, got[c], error);
    if (left > 0 && variance_[c] > 0) sum += left * left / variance_[c];
  }
  return sum;
}

bool Allowance::admits(std::span<const double> got) const {
  for (std::size_t c = 0; c < got.size(); ++c) {
    if (!std::isfinite(got[c]) || !(std::abs(got[c] - exact_[c]) <= element_limit(c, got[c]))) return false;
  }
  if (!admits_factor(got)) return false;
  // The residual is convex in the common factor, so a ternary search finds its least value.
  double low = -common_.below;
  double high = common_.above;
  for (int step = 0; step < 24; ++step) {
    const double third = (high - low) / 3;
    const double at_low = residual(got, low + third);
    const double at_high = residual(got, high - third);
    if (std::min(at_low, at_high) <= residual_limit_) return true;
    if (at_low < at_high) {
      high -= third;
    } else {
      low += third;
    }
  }
  return false;
}

Excess Allowance::excess(std::span<const double> got) const {
  double errors = 0;
  double typical = 0;
  for (std::size_t c = 0; c < got.size(); ++c) {
    errors += std::pow(got[c] - exact_[c], 2);
    typical += variance_[c] + std::pow(fixed_limit(c, exact_[c], got[c] - exact_[c]), 2) / 3;
  }
  // The limit depends on the error's direction, so find the largest share of this error that is admitted.
  double admitted = 0;
  double rejected = 1;
  std::vector<double> closer(got.size());
  for (int step = 0; step < 24; ++step) {
    const double share = (admitted + rejected) / 2;
    for (std::size_t c = 0; c < got.size(); ++c) closer[c] = std::lerp(exact_[c], got[c], share);
    (admits(closer) ? admitted : rejected) = share;
  }
  const auto columns = static_cast<double>(got.size());
  const double error = std::sqrt(errors / columns);
  return {error, std::sqrt(typical / columns), rejected * error};
}

}  // namespace attnfuzz::oracle
