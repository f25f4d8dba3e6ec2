// The tolerance rules for gradients.
#include <algorithm>
#include <cmath>
#include <map>

#include "mutation/baselines/eager.hpp"
#include "mutation/baselines/rules.hpp"

namespace attnfuzz::baselines {
namespace {

using oracle::backward::Gradients;
using oracle::backward::Problem;

/// Emulates PyTorch's autograd on the eager operations. As in FlashAttention's tests, K and V are repeated
/// for each query head, so their gradients are rounded once for each head and once more after the sum.
class EagerGradients {
 public:
  /// `exact` only gives the shapes.
  EagerGradients(const Problem& problem, const Gradients& exact)
      : problem_(problem), exact_(exact), eager_(problem.semantics, problem.requests) {
    for (const Output output : oracle::backward::kGradientOutputs)
      sums_[output].resize(exact[output].values.size());
    for (std::int64_t index = 0; index < std::ssize(problem.requests); ++index) {
      for (int head = 0; head < problem.semantics.heads.q; ++head) add_head(index, head);
      first_row_ += problem.requests[index].q_len;
      first_key_ += problem.requests[index].kv_len;
    }
  }

  float at(Output output, std::int64_t token, int head, std::int64_t column) const {
    return eager_.kept(sums_.at(output)[exact_[output].index(token, head, column)]);
  }

 private:
  float* row_of(Output output, std::int64_t token, int head) {
    return &sums_[output][exact_[output].index(token, head, 0)];
  }

  void add_head(std::int64_t index, int head) {
    const Heads& heads = problem_.semantics.heads;
    const oracle::RequestInputs& request = problem_.requests[index];
    dk_.assign(request.kv_len * heads.qk_size, 0);
    dv_.assign(request.kv_len * heads.v_size, 0);
    for (std::int64_t row = 0; row < request.q_len; ++row)
      add_row({.request = index, .row = row, .head = head});
    const double scale = oracle::scale_of(problem_.semantics);
    for (std::int64_t key = 0; key < request.kv_len; ++key) {
      float* dk = row_of(Output::dk, first_key_ + key, head / heads.group());
      float* dv = row_of(Output::dv, first_key_ + key, head / heads.group());
      for (int c = 0; c < heads.qk_size; ++c)
        dk[c] += eager_.kept(eager_.kept(dk_[key * heads.qk_size + c]) * scale);
      for (int c = 0; c < heads.v_size; ++c) dv[c] += eager_.kept(dv_[key * heads.v_size + c]);
    }
  }

  void add_row(const oracle::RowId& id) {
    const Heads& heads = problem_.semantics.heads;
    const oracle::backward::Upstream& upstream = problem_.upstream[id.request];
    const Eager::Softmax softmax = eager_.softmax(id);
    const std::int64_t first = softmax.rule.keys.begin;
    const std::int64_t count = std::ssize(softmax.weights);
    Floats dout(heads.v_size);
    for (int c = 0; c < heads.v_size; ++c) dout[c] = upstream.dout.at(id.row, id.head, c);

    Floats dx(count);
    float delta = upstream.dlse.data != nullptr ? -upstream.dlse.at(id.row, id.head, 0) : 0;
    for (std::int64_t n = 0; n < count; ++n) {
      const float* v = eager_.v_of(first + n);
      float* dv = &dv_[(first + n) * heads.v_size];
      float dp = 0;
      for (int c = 0; c < heads.v_size; ++c) {
        dp += dout[c] * v[c];
        dv[c] += softmax.weights[n] * dout[c];
      }
      dx[n] = eager_.kept(dp);
      delta += softmax.weights[n] * dx[n];
    }
    if (softmax.sink_weight > 0)
      *row_of(Output::dsinks, 0, id.head) -= eager_.kept(softmax.sink_weight * delta);

    const float cap = problem_.semantics.options.softcap;
    for (std::int64_t n = 0; n < count; ++n) {
      dx[n] = eager_.kept(eager_.kept(softmax.weights[n] * (dx[n] - delta)) * softmax.rule.temperature);
      if (cap > 0) {
        const float of_tanh = eager_.kept(dx[n] * cap);
        dx[n] = eager_.kept(eager_.kept(of_tanh * (1 - softmax.tanh[n] * softmax.tanh[n])) / cap);
      }
    }
    Floats q(heads.qk_size);
    float* dq = row_of(Output::dq, first_row_ + id.row, id.head);
    for (int c = 0; c < heads.qk_size; ++c) {
      q[c] = problem_.requests[id.request].q.at(id.row, id.head, c);
      const float* k = eager_.column_of_k(c) + first;
      for (std::int64_t n = 0; n < count; ++n) dq[c] += dx[n] * k[n];
    }
    for (std::int64_t n = 0; n < count; ++n) {
      float* dk = &dk_[(first + n) * heads.qk_size];
      for (int c = 0; c < heads.qk_size; ++c) dk[c] += dx[n] * q[c];
    }
  }

  const Problem& problem_;
  const Gradients& exact_;
  Eager eager_;
  std::map<Output, Floats> sums_;
  std::int64_t first_row_ = 0;
  std::int64_t first_key_ = 0;
  Floats dk_;  ///< Of one query head, as [keys, columns].
  Floats dv_;
};

/// The absolute part of cudnn-frontend's tolerance.
double absolute_tolerance(Output output, Dtype dtype) {
  if (output == Output::dsinks) return 4e-2;
  return dtype == Dtype::bf16 && output != Output::dq ? 7e-2 : 2e-2;
}

double unit_in_last_place(Dtype dtype, double value) {
  return std::ldexp(dtype == Dtype::bf16 ? 0x1p-7 : 0x1p-10, std::ilogb(std::max(value, 0x1p-14)));
}

}  // namespace

Rejections judge_by_tolerance(const backward::BackwardCall& observed) {
  const backward::ProblemViews views(observed);
  const Gradients exact = oracle::backward::gradients_of(views.problem());
  const EagerGradients eager(views.problem(), exact);
  const Dtype dtype = observed.c.call.dtype;
  Rejections rejected;
  for (const auto& result : backward::results_of(observed.gradients)) {
    const Output output = result.first;
    double own_error = 0;
    double eager_error = 0;
    double largest = 0;
    oracle::backward::for_each_element(
        exact[output], result.second,
        [&](std::int64_t token, int head, std::int64_t column, const oracle::Element& element, double got) {
          const double error = element.error(got);
          rejected.allclose |= !(error <= absolute_tolerance(output, dtype) + 2e-2 * std::abs(element.value));
          raise_to(own_error, error);
          raise_to(eager_error, element.error(eager.at(output, token, head, column)));
          raise_to(largest, std::abs(element.value));
        });
    const double constant = output == Output::dsinks ? 2 * unit_in_last_place(dtype, largest) : 1e-5;
    rejected.twice_eager |= !(own_error <= times_eager(observed.c.call) * eager_error + constant);
  }
  return rejected;
}

}  // namespace attnfuzz::baselines
