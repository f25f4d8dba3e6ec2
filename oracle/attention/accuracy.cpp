#include "oracle/attention/accuracy.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/geometry.hpp"

namespace attnfuzz::oracle {
namespace {

constexpr double kErrorLimit = 2;
constexpr double kBiasLimit = 0.3;

struct Sums {
  double count = 0;
  double squares = 0;
  double outwards = 0;
  double ideal_squares = 0;
};

std::vector<double> rows_of(const TensorView& view, std::int64_t tokens, int head, int columns) {
  std::vector<double> values;
  values.reserve(tokens * columns);
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (int column = 0; column < columns; ++column) values.push_back(view.at(token, head, column));
  }
  return values;
}

void add_head(const Semantics& semantics, const RequestInputs& request, const TensorView& got, int head,
              Sums& sums) {
  const int size = semantics.heads.qk_size;
  const int columns = semantics.heads.v_size;
  const std::vector<double> q = rows_of(request.q, request.q_len, head, size);
  const std::vector<double> k = rows_of(request.k, request.kv_len, head / semantics.heads.group(), size);
  const std::vector<double> v = rows_of(request.v, request.kv_len, head / semantics.heads.group(), columns);
  const auto rounded = [&](double value) -> double {
    return round_to(semantics.out_dtype, static_cast<float>(value));
  };

  for (std::int64_t row = 0; row < request.q_len; ++row) {
    const std::int64_t own = position(semantics.options, request, row);
    std::vector<double> scores(semantics.options.causal ? own + 1 : request.kv_len);
    for (std::size_t j = 0; j < scores.size(); ++j) {
      scores[j] =
          std::inner_product(&q[row * size], &q[row * size] + size, &k[j * size], 0.0) / std::sqrt(size);
      if (request.bias.data != nullptr) scores[j] += request.bias.at(row, head, static_cast<std::int64_t>(j));
    }
    const double top = *std::max_element(scores.begin(), scores.end());
    if (top == -kInfinity) continue;
    double total = 0;
    std::vector<double> exact(columns);
    std::vector<double> ideal(columns);
    for (std::size_t j = 0; j < scores.size(); ++j) {
      const double weight = std::exp(scores[j] - top);
      const double short_weight = rounded(weight);
      total += weight;
      for (int c = 0; c < columns; ++c) {
        exact[c] += weight * v[j * columns + c];
        ideal[c] += short_weight * v[j * columns + c];
      }
    }
    for (int c = 0; c < columns; ++c) {
      const double value = exact[c] / total;
      const double error = got.at(row, head, c) - value;
      const double ideal_error = rounded(ideal[c] / total) - value;
      sums.count += 1;
      sums.squares += error * error;
      sums.outwards += value < 0 ? -error : error;
      sums.ideal_squares += ideal_error * ideal_error;
    }
  }
}

double median(std::span<const Accuracy> calls, double Accuracy::* figure) {
  std::vector<double> values;
  for (const Accuracy& call : calls) values.push_back(call.*figure);
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

Accuracy measure_accuracy(const Problem& problem, std::span<const RequestOutputs> outputs) {
  Sums sums;
  for (std::size_t r = 0; r < problem.requests.size(); ++r) {
    for (int head = 0; head < problem.semantics.heads.q; ++head)
      add_head(problem.semantics, problem.requests[r], outputs[r].out, head, sums);
  }
  if (!(sums.ideal_squares > 0)) return {};
  return {std::sqrt(sums.squares / sums.ideal_squares),
          sums.outwards / std::sqrt(sums.count * sums.ideal_squares)};
}

std::optional<std::string> judge_accuracy(std::span<const Accuracy> calls) {
  const auto all = [&](auto past) { return !calls.empty() && std::all_of(calls.begin(), calls.end(), past); };
  if (all([](Accuracy call) { return call.bias < -kBiasLimit; }) ||
      all([](Accuracy call) { return call.bias > kBiasLimit; })) {
    const double bias = median(calls, &Accuracy::bias);
    return fmt::format(
        "in all {} calls the output is biased {} zero, typically by {:.2f} of an ideal kernel's error{}",
        calls.size(), bias < 0 ? "towards" : "away from", std::abs(bias),
        bias < 0 ? "; a kernel that is meant to truncate instead of rounding declares the step \"truncation\""
                 : "");
  }
  if (all([](Accuracy call) { return call.error > kErrorLimit; })) {
    return fmt::format("in all {} calls the error is over {} times an ideal kernel's, typically {:.2f} times",
                       calls.size(), kErrorLimit, median(calls, &Accuracy::error));
  }
  return std::nullopt;
}

}  // namespace attnfuzz::oracle
