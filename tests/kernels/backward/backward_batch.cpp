#include "backward_batch.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace attnfuzz::kernels::testing {
namespace {

constexpr std::byte kNanByte{0xff};
/// A generous relative error for a few fp32 operations.
constexpr double kSlack = 0x1p-20;

double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double absolute_dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                            [](double x, double y) { return std::abs(x * y); });
}

double rounded(attnfuzz::Dtype dtype, double value) {
  std::byte bytes[sizeof(float)];
  store(dtype, static_cast<float>(value), bytes);
  return load(dtype, bytes);
}

/// The most that rounding to the type can change a value by.
double rounding_of(attnfuzz::Dtype dtype, double value) {
  return unit_roundoff(dtype) * std::abs(value) + (dtype == attnfuzz::Dtype::fp16 ? 0x1p-25 : 0x1p-126);
}

/// Zeros for the tokens from `begin` to `end`, and NaN for the others.
Reference::Gradient zeros_like(const Grid& input, int begin, int end) {
  Grid zeros = input;
  std::ranges::fill(zeros.values, NAN);
  const std::ptrdiff_t line = std::ptrdiff_t{input.heads} * input.columns;
  std::fill(zeros.values.begin() + begin * line, zeros.values.begin() + end * line, 0);
  return {zeros, zeros};
}

/// Adds `factor`, which may be off by `error`, times `line`.
void add_line(Reference::Gradient& sums, int token, int head, double factor, double error,
              std::span<const double> line) {
  const auto exact = sums.exact(token, head);
  const auto tolerance = sums.tolerance(token, head);
  for (std::size_t i = 0; i < line.size(); ++i) {
    exact[i] += factor * line[i];
    tolerance[i] += error * std::abs(line[i]);
  }
}

}  // namespace

template <class Function>
void Reference::each_row(Function function) {
  for (int request = 0; request < std::ssize(scenario.requests); ++request) {
    for (int token = q_starts[request]; token < q_starts[request + 1]; ++token) {
      for (int head = 0; head < scenario.heads.q; ++head) function(request, token, head);
    }
  }
}

Reference::Reference(Scenario described, Upstream upstream)
    : scenario(std::move(described)), q_starts{upstream.first_token}, k_starts{upstream.first_token} {
  const Heads& heads = scenario.heads;
  for (const Lengths& lengths : scenario.requests) {
    q_starts.push_back(q_starts.back() + lengths.q);
    k_starts.push_back(k_starts.back() + lengths.kv);
  }
  const int total_q = q_starts.back() + scenario.spare_tokens;
  const int total_k = k_starts.back() + scenario.spare_keys;
  q = {total_q, heads.q, heads.qk_size};
  k = {total_k, heads.kv, heads.qk_size};
  v = {total_k, heads.kv, heads.v_size};
  out = dout = {total_q, heads.q, heads.v_size};
  lse = dlse = {total_q, heads.q, 1};
  sinks = {1, heads.q, 1};
  std::ranges::fill(sinks.values, -INFINITY);
  std::ranges::copy(scenario.options.sinks, sinks.values.begin());
  for (int i = 0; scenario.alibi && i < std::ssize(scenario.requests) * heads.q; ++i)
    slopes.push_back(0.02F * static_cast<float>(i % 11 - 2));

  std::minstd_rand random;
  const auto fill = [&](std::span<double> line, double mean) {
    for (double& x : line)
      x = rounded(scenario.dtype, mean + static_cast<double>(random() % 4001) / 1000 - 2);
  };
  each_row([&](int request, int token, int head) {
    fill(q(token, head), scenario.qk_mean);
    fill(dout(token, head), 0);
    if (upstream.broadcast_dout) std::ranges::copy(dout(q_starts[0], 0), dout(token, head).begin());
    fill(dlse(token, head), 0);
    if (!upstream.dlse) dlse(token, head)[0] = 0;
    // Keys that no row sees stay NaN.
    const int kv_head = head / (heads.q / heads.kv);
    for (int key = k_starts[request]; key < k_starts[request + 1]; ++key) {
      if (!sees(request, token, key) || !std::isnan(v(key, kv_head)[0])) continue;
      fill(k(key, kv_head), scenario.qk_mean);
      fill(v(key, kv_head), 0);
    }
  });
}

int Reference::position(int request, int token) const {
  const auto [q_len, kv_len] = scenario.requests[request];
  return token - q_starts[request] + (scenario.options.alignment == Alignment::top_left ? 0 : kv_len - q_len);
}

bool Reference::sees(int request, int token, int key) const {
  const Options& options = scenario.options;
  const int row = position(request, token);
  const int column = key - k_starts[request];
  if (options.causal && column > row) return false;
  if (options.window_left >= 0 && row - column > options.window_left) return false;
  if (options.window_right >= 0 && column - row > options.window_right) return false;
  return scenario.chunk == 0 || (row >= 0 && row / scenario.chunk == column / scenario.chunk);
}

std::vector<Reference::Score> Reference::scores(int request, int token, int head) {
  const Options& options = scenario.options;
  const int kv_head = head / (scenario.heads.q / scenario.heads.kv);
  const int row = position(request, token);
  const double scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(q.columns)));
  const bool heated = options.temperature_len > 0 && row > options.temperature_len;
  const double temperature = heated ? std::log2(row) / std::log2(options.temperature_len) : 1;
  const double slope = slopes.empty() ? 0 : slopes[request * scenario.heads.q + head];
  std::vector<Score> result;
  for (int key = k_starts[request]; key < k_starts[request + 1]; ++key) {
    if (!sees(request, token, key)) continue;
    const double x = scale * dot(q(token, head), k(key, kv_head));
    const double t = options.softcap > 0 ? std::tanh(x / options.softcap) : 0;
    const double bias = -slope * std::abs(row - (key - k_starts[request]));
    result.push_back(
        {key, temperature * (options.softcap > 0 ? options.softcap * t : x) + bias,
         scale * temperature * (1 - t * t),
         temperature * std::abs(scale) * absolute_dot(q(token, head), k(key, kv_head)) + std::abs(bias)});
  }
  return result;
}

double Reference::forward() {
  double loss = 0;
  each_row([&](int request, int token, int head) {
    const std::vector<Score> row = scores(request, token, head);
    const double sink = sinks(0, head)[0];
    const auto sums = out(token, head);
    std::ranges::fill(sums, 0);
    double top = lse(token, head)[0] = sink;
    for (const Score& score : row) top = std::max(top, score.value);
    if (std::isinf(top)) return;
    double mass = std::exp(sink - top);
    for (const Score& score : row) mass += std::exp(score.value - top);
    for (const Score& score : row) {
      const auto values = v(score.key, head / (scenario.heads.q / scenario.heads.kv));
      const double weight = std::exp(score.value - top) / mass;
      for (int i = 0; i < v.columns; ++i) sums[i] += weight * values[i];
    }
    lse(token, head)[0] = top + std::log(mass);
    loss += dot(sums, dout(token, head)) + dot(lse(token, head), dlse(token, head));
  });
  return loss;
}

/// The tolerance allows for fp32 arithmetic, and for one rounding each of P and of dX before the scale.
void Reference::add_gradients(int request, int token, int head) {
  const double row_lse = lse(token, head)[0];
  if (std::isinf(row_lse)) return;
  const int kv_head = head / (scenario.heads.q / scenario.heads.kv);
  const double scale = scenario.options.scale.value_or(1 / std::sqrt(q.columns));
  const auto upstream = dout(token, head);
  const double delta = dot(upstream, out(token, head)) - dlse(token, head)[0];
  const double delta_error = kSlack * (absolute_dot(upstream, out(token, head)) + std::abs(delta));
  for (const Score& score : scores(request, token, head)) {
    const double weight = std::exp(score.value - row_lse);
    const double drift = std::expm1(std::min(kSlack * (1 + score.magnitude + std::abs(row_lse)), 1.0));
    add_line(dv, score.key, kv_head, weight, weight * drift + rounding_of(scenario.dtype, weight), upstream);

    const double difference = dot(upstream, v(score.key, kv_head)) - delta;
    const double difference_error = kSlack * absolute_dot(upstream, v(score.key, kv_head)) + delta_error;
    const double gradient = weight * difference * score.derivative;
    const double error = weight * std::max(std::abs(score.derivative), std::abs(scale)) *
                             (std::abs(difference) * drift + difference_error) +
                         rounding_of(scenario.dtype, gradient) +
                         std::abs(scale) * rounding_of(scenario.dtype, 0);
    add_line(dq, token, head, gradient, error, k(score.key, kv_head));
    add_line(dk, score.key, kv_head, gradient, error, q(token, head));
  }
  const double share = std::exp(sinks(0, head)[0] - row_lse);
  add_line(dsinks, 0, head, -share * delta, share * (delta_error + 8 * kSlack * std::abs(delta)), {{1.0}});
}

void Reference::backward() {
  dq = zeros_like(q, q_starts.front(), q_starts.back());
  dk = zeros_like(k, k_starts.front(), k_starts.back());
  dv = zeros_like(v, k_starts.front(), k_starts.back());
  dsinks = zeros_like(sinks, 0, 1);
  each_row([&](int request, int token, int head) { add_gradients(request, token, head); });
}

/// Each head and each token is followed by `gaps` times the scenario's padding, except at the very end.
BackwardBatch::Placed BackwardBatch::place(const Grid& grid, attnfuzz::Dtype dtype, int gaps,
                                           bool poison_only) const {
  const std::int64_t column_stride = reference_.scenario.column_stride;
  const std::int64_t gap = std::int64_t{gaps} * reference_.scenario.padding;
  const std::int64_t head_stride = grid.columns * column_stride + gap;
  const std::int64_t token_stride = grid.heads * head_stride + gap;
  const auto offset_of = [&](std::int64_t i) {
    const std::int64_t line = i / grid.columns;
    return (line / grid.heads * token_stride + line % grid.heads * head_stride +
            i % grid.columns * column_stride) *
           attnfuzz::bytes_of(dtype);
  };
  const std::int64_t count = std::ssize(grid.values);
  std::vector<std::byte> bytes(count == 0 ? 0 : offset_of(count - 1) + attnfuzz::bytes_of(dtype), kNanByte);
  for (std::int64_t i = 0; i < count && !poison_only; ++i)
    store(dtype, static_cast<float>(grid.values[i]), &bytes[offset_of(i)]);
  return {{nullptr, dtype, token_stride, head_stride, column_stride}, {back_end_, bytes}};
}

BackwardBatch::BackwardBatch(const BackEnd& back_end, const Scenario& scenario, Upstream upstream)
    : back_end_(back_end), reference_(scenario, upstream) {
  constexpr auto kFp32 = attnfuzz::Dtype::fp32;
  reference_.forward();
  for (double& x : reference_.out.values) x = rounded(scenario.dtype, x);
  for (double& x : reference_.lse.values) x = rounded(kFp32, x);
  reference_.backward();

  arguments.forward.q = q_ = place(reference_.q, scenario.dtype, 1);
  arguments.forward.k = k_ = place(reference_.k, scenario.dtype, 2);
  arguments.forward.v = v_ = place(reference_.v, scenario.dtype, 3);
  arguments.forward.out = out_ = place(reference_.out, scenario.dtype, 4);
  arguments.dout = dout_ = place(reference_.dout, scenario.dtype, 5);
  if (upstream.broadcast_dout) arguments.dout.token_stride = arguments.dout.head_stride = 0;
  arguments.dq = dq_ = place(reference_.q, scenario.dtype, 6, true);
  arguments.dk = dk_ = place(reference_.k, scenario.dtype, 7, true);
  arguments.dv = dv_ = place(reference_.v, scenario.dtype, 8, true);

  const auto floats = [](const Placed& placed) { return reinterpret_cast<float*>(placed.memory.data()); };
  lse_ = place(reference_.lse, kFp32, 0);
  dlse_ = place(reference_.dlse, kFp32, 1);
  dsinks_ = {{nullptr, kFp32, 0, 1}, {back_end, std::vector(sizeof(float) * scenario.heads.q, kNanByte)}};
  arguments.forward.lse = {floats(lse_), lse_.strides.head_stride, lse_.strides.token_stride};
  if (upstream.dlse) arguments.dlse = {floats(dlse_), dlse_.strides.head_stride, dlse_.strides.token_stride};
  arguments.dsinks = floats(dsinks_);
  describe_call();
}

void BackwardBatch::describe_call() {
  const Scenario& scenario = reference_.scenario;
  const Options& options = scenario.options;
  Arguments& args = arguments.forward;
  args.dtype = static_cast<Dtype>(scenario.dtype);
  args.batch = static_cast<int>(scenario.requests.size());
  args.q_heads = scenario.heads.q;
  args.kv_heads = scenario.heads.kv;
  args.qk_size = scenario.heads.qk_size;
  args.v_size = scenario.heads.v_size;
  for (const Lengths& lengths : scenario.requests) {
    args.max_seqlen_q = std::max(args.max_seqlen_q, lengths.q + scenario.spare_tokens);
    args.max_seqlen_k = std::max(args.max_seqlen_k, lengths.kv + scenario.spare_keys);
  }
  args.total_q = reference_.q_starts.back() + scenario.spare_tokens;
  arguments.total_k = reference_.k_starts.back() + scenario.spare_keys;
  copy_options(scenario, args);

  q_starts_ = {back_end_, reference_.q_starts};
  k_starts_ = {back_end_, reference_.k_starts};
  slopes_ = {back_end_, reference_.slopes};
  sinks_ = {back_end_, options.sinks};
  args.cu_seqlens_q = q_starts_.data();
  args.cu_seqlens_k = k_starts_.data();
  args.alibi_slopes = {slopes_.data(), args.q_heads};
  args.sinks = sinks_.data();
  args.workspace_bytes = back_end_.backward_workspace_size(arguments);
  workspace_ = {back_end_, std::vector(args.workspace_bytes, kNanByte)};
  args.workspace = workspace_.data();
}

::testing::AssertionResult BackwardBatch::is_right() const {
  for (const auto& [name, placed, gradient] : {std::tuple{"dq", &dq_, &reference_.dq},
                                               {"dk", &dk_, &reference_.dk},
                                               {"dv", &dv_, &reference_.dv},
                                               {"dsinks", &dsinks_, &reference_.dsinks}}) {
    std::vector<std::byte> bytes = placed->memory.read();
    TensorView view = placed->strides;
    view.data = bytes.data();
    const Grid& exact = gradient->exact;
    for (int i = 0; i < std::ssize(exact.values); ++i) {
      if (std::isnan(exact.values[i])) continue;
      const int token = i / exact.columns / exact.heads;
      const int head = i / exact.columns % exact.heads;
      const double got = view.at(token, head, i % exact.columns);
      const double slack = gradient->tolerance.values[i];
      const double tolerance = slack + rounding_of(view.dtype, std::abs(exact.values[i]) + slack);
      if (!(std::abs(got - exact.values[i]) <= tolerance)) {
        return ::testing::AssertionFailure()
               << name << " of token " << token << ", head " << head << ", column " << i % exact.columns
               << ": " << got << " for " << exact.values[i] << " +/- " << tolerance;
      }
      std::fill_n(bytes.begin() + (view.address(token, head, i % exact.columns) - view.data),
                  attnfuzz::bytes_of(view.dtype), kNanByte);
    }
    if (std::ranges::count(bytes, kNanByte) != std::ssize(bytes))
      return ::testing::AssertionFailure() << "a gap in " << name << " was written";
  }
  return ::testing::AssertionSuccess();
}

std::vector<std::byte> BackwardBatch::bits() const {
  std::vector<std::byte> all;
  for (const Placed* placed : {&dq_, &dk_, &dv_, &dsinks_})
    std::ranges::copy(placed->memory.read(), std::back_inserter(all));
  return all;
}

}  // namespace attnfuzz::kernels::testing
