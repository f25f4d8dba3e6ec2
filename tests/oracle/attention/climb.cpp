#include "tests/oracle/attention/climb.hpp"
#include "oracle/attention/bound/magnitudes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace attnfuzz::oracle::test {
namespace {

/// A few steps of the type away, near, or far: a rounding changes with the first, its size with the last.
std::function<double(double)> any_move(Dtype dtype, Random& random) {
  const double sign = one_of(random, {-1.0, 1.0});
  const double factor =
      one_of(random, {1 + sign * unit_roundoff(dtype) * (1.5 + random.below(6)),
                      1 + sign * 0.1 * random.uniform(), std::exp2(sign * 2 * random.uniform()),
                      std::exp2(sign * random.below(12)), std::exp2(sign * random.below(130)), -1.0, 0.0});
  const double fresh = random.normal();
  const double largest = largest_finite(dtype);
  return [=](double x) {
    return std::isinf(x) ? x : std::clamp((x == 0 ? fresh : x) * factor, -largest, largest);
  };
}

void move_option(float& option, Random& random) {
  constexpr double kFar = 0x1p125;
  const double moved = any_move(Dtype::fp32, random)(option);
  if (option != 0 && moved != 0)
    option = static_cast<float>(std::copysign(std::clamp(std::abs(moved), 0x1p-149, kFar), moved));
}

/// Any wrong element counts, in whichever output. Rounding a subnormal output comes next to the bound with no
/// effort, and would draw every search there, so such an element counts only if it is wrong.
double worst_ratio(const Call& call, Output output) {
  double worst = 0;
  const auto add = [&](Output of, const Element& element, double got) {
    if (!element.admits(got)) worst = kInfinity;
    const bool normal =
        of == Output::lse || std::abs(element.value) >= smallest_normal(call.semantics.out_dtype);
    if (of == output && normal && element.bound > 0 && element.bound < kInfinity)
      worst = std::max(worst, element.error(got) / element.bound);
  };
  const Request& request = call.requests.front();
  for (const auto& [id, answer] : call.answers()) {
    for (int c = 0; c < std::ssize(answer.out); ++c)
      add(Output::out, answer.out[c], request.out.at(id.row, 0, c));
    add(Output::lse, answer.lse, request.lse.at(id.row, 0, 0));
  }
  return worst;
}

}  // namespace

void move_part(Tensor& tensor, std::int64_t rows, int columns, Random& random) {
  const auto move = any_move(tensor.view().dtype, random);
  const int row = random.below(static_cast<int>(rows));
  const int column = random.below(columns);
  const bool every_row = random.below(3) == 0;
  const bool every_column = random.below(3) == 0;
  const bool level = random.below(5) == 0;
  const double chosen = tensor.at(row, 0, column);
  tensor.fill([&](std::int64_t r, int, int c) -> double {
    const double x = tensor.at(r, 0, c);
    if ((r != row && !every_row) || (c != column && !every_column)) return x;
    return level ? chosen : x == 0 && (r != row || c != column) ? 0 : move(x);
  });
}

void move_something(Call& call, Random& random) {
  Request& request = call.requests.front();
  Options& options = call.semantics.options;
  const Heads& heads = call.semantics.heads;
  switch (random.below(10)) {
    case 0:
    case 1: return move_part(request.q, request.q_len, heads.qk_size, random);
    case 2:
    case 3:
    case 4: return move_part(request.k, request.kv_len, heads.qk_size, random);
    case 5:
    case 6: return move_part(request.v, request.kv_len, heads.v_size, random);
    case 7:
      if (request.bias.view().data != nullptr)
        return move_part(request.bias, request.q_len, static_cast<int>(request.kv_len), random);
      [[fallthrough]];
    case 8:
      if (!options.scale) options.scale = 0.25F;
      return move_option(*options.scale, random);
    default:
      for (std::vector<float>* list : {&request.slopes, &options.sinks}) {
        if (!list->empty() && random.below(2) == 0) return move_option(list->front(), random);
      }
      move_option(options.softcap, random);
      options.softcap = std::abs(options.softcap);
  }
}

double climb(Call& call, const AnyKernel& kernel, Output output, int moves, Random& random) {
  double best = kernel(call) ? worst_ratio(call, output) : 0;
  for (; moves > 0 && best <= 1; --moves) {
    Call next = call;
    for (int count = 1 + random.below(2); count > 0; --count) move_something(next, random);
    const double ratio = kernel(next) ? worst_ratio(next, output) : -1;
    if (ratio < best) continue;
    best = ratio;
    call = std::move(next);
  }
  return best;
}

std::string spelled_out(const Call& call) {
  const Request& request = call.requests.front();
  const Options& options = call.semantics.options;
  const Heads& heads = call.semantics.heads;
  std::string text =
      fmt::format("causal {}, window {}, scale {}, cap {}, temperature {}, slope [{}], sink [{}]",
                  options.causal, options.window_left, options.scale.value_or(NAN), options.softcap,
                  options.temperature_len, fmt::join(request.slopes, ""), fmt::join(options.sinks, ""));
  const auto add = [&](const char* name, const Tensor& tensor, std::int64_t rows, std::int64_t columns) {
    for (std::int64_t row = 0; row < rows && tensor.view().data != nullptr; ++row) {
      text += fmt::format("\n{}[{}]", name, row);
      for (int c = 0; c < columns; ++c) {
        if (tensor.at(row, 0, c) != 0) text += fmt::format(" {}:{}", c, tensor.at(row, 0, c));
      }
    }
  };
  add("q", request.q, request.q_len, heads.qk_size);
  add("k", request.k, request.kv_len, heads.qk_size);
  add("v", request.v, request.kv_len, heads.v_size);
  add("mask", request.bias, request.q_len, request.kv_len);
  return text;
}

}  // namespace attnfuzz::oracle::test
