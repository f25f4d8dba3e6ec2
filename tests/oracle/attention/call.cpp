#include "tests/oracle/attention/call.hpp"

#include <mutex>
#include <stdexcept>

#include "oracle/attention/evaluate.hpp"
#include "oracle/attention/exercised.hpp"
#include "oracle/attention/gpu/oracle.hpp"
#include "oracle/attention/gpu/resident.hpp"
#include "tests/oracle/attention/gpu/emulated_gpu.hpp"

namespace attnfuzz::oracle::test {

Tensor::Tensor(Dtype dtype, std::int64_t tokens, int heads, int columns)
    : dtype_(dtype),
      tokens_(tokens),
      heads_(heads),
      columns_(columns),
      bytes_(tokens * heads * columns * bytes_of(dtype)) {}

TensorView Tensor::view() const {
  return {bytes_.data(), dtype_, std::int64_t{heads_} * columns_, columns_, 1};
}

void Tensor::set(std::int64_t token, int head, int column, double value) {
  store(dtype_, static_cast<float>(value),
        &bytes_.at(((token * heads_ + head) * columns_ + column) * bytes_of(dtype_)));
}

void Tensor::fill(const std::function<double(std::int64_t, int, int)>& value) {
  for (std::int64_t token = 0; token < tokens_; ++token) {
    for (int head = 0; head < heads_; ++head) {
      for (int column = 0; column < columns_; ++column) set(token, head, column, value(token, head, column));
    }
  }
}

Tensor Tensor::as(Dtype dtype) const {
  Tensor other(dtype, tokens_, heads_, columns_);
  other.fill(
      [&](std::int64_t token, int head, int column) { return saturated(dtype, at(token, head, column)); });
  return other;
}

Call::Call(const Heads& heads, Dtype dtype) : semantics{.heads = heads, .out_dtype = dtype} {}

Request& Call::add(std::int64_t q_len, std::int64_t kv_len) {
  const Heads& heads = semantics.heads;
  const Dtype dtype = semantics.out_dtype;
  rows.push_back({std::ssize(requests), 0, q_len});
  return requests.emplace_back(
      Request{q_len, kv_len, Tensor(dtype, q_len, heads.q, heads.qk_size),
              Tensor(dtype, kv_len, heads.kv, heads.qk_size), Tensor(dtype, kv_len, heads.kv, heads.v_size),
              Tensor(dtype, q_len, heads.q, heads.v_size), Tensor(Dtype::fp32, q_len, heads.q, 1)});
}

void Call::answer_rightly() {
  for (const auto& [id, answer] : answers()) {
    Request& request = requests[id.request];
    for (int c = 0; c < std::ssize(answer.out); ++c) request.out.set(id.row, id.head, c, answer.out[c].value);
    request.lse.set(id.row, id.head, 0, answer.lse.value);
  }
}

std::vector<RequestInputs> Call::inputs() const {
  std::vector<RequestInputs> views;
  views.reserve(requests.size());
  for (const Request& r : requests)
    views.push_back(
        {r.q_len, r.kv_len, r.q.view(), r.k.view(), r.v.view(), r.slopes, r.bias.view(), r.descales()});
  return views;
}

std::vector<RequestOutputs> Call::outputs() const {
  std::vector<RequestOutputs> views;
  views.reserve(requests.size());
  for (const Request& r : requests) views.push_back({r.out.view(), has_lse ? r.lse.view() : TensorView{}});
  return views;
}

namespace {

Answers gathered(const std::function<void(const Consumer&)>& produce) {
  Answers found;
  std::mutex mutex;
  produce([&](std::span<const RowAnswer> block) {
    const std::scoped_lock lock(mutex);
    for (const RowAnswer& row : block) {
      if (!found.emplace(row.id, Answer{{row.out.begin(), row.out.end()}, row.lse}).second) {
        throw std::logic_error("a row was answered twice");
      }
    }
  });
  return found;
}

}  // namespace

Answers answers_on(const gpu::Oracle& oracle, const Problem& problem) {
  const gpu::Resident resident(oracle.machine, problem);
  return gathered([&](const Consumer& consume) { oracle.evaluate(resident.problem(), consume); });
}

Answers answers_to(const Problem& problem, const Method& method) {
  if (method.precision == Precision::gpu) return answers_on({emulated_gpu()}, problem);
  return gathered([&](const Consumer& consume) { evaluate(problem, method, consume); });
}

Answers Call::answers(const Method& method) const { return answers_to({semantics, inputs(), rows}, method); }

Verdict Call::verdict(const Method& method) const {
  if (method.precision == Precision::gpu)
    return judge_on({emulated_gpu()}, {semantics, inputs(), rows}, outputs());
  return judge({semantics, inputs(), rows}, outputs(), method);
}

Features Call::features() const { return exercised({semantics, inputs(), rows}); }

double Random::uniform() {
  state_ = state_ * 6364136223846793005U + 1442695040888963407U;
  const std::uint64_t mixed = (state_ ^ (state_ >> 32U)) * 0x9e3779b97f4a7c15U;
  return static_cast<double>(mixed >> 11U) * 0x1p-53;
}

double Random::normal() {
  double sum = -1.5;
  for (int i = 0; i < 3; ++i) sum += uniform();
  return 2 * sum;
}

void fill_normal(Request& request, Random& random) {
  for (Tensor* tensor : {&request.q, &request.k, &request.v}) {
    tensor->fill([&](std::int64_t, int, int) { return random.normal(); });
  }
}

void aim_probes(Request& request, std::int64_t first) {
  request.v.fill([&](std::int64_t key, int, int column) { return key == first + column ? 1 : 0; });
}

}  // namespace attnfuzz::oracle::test
