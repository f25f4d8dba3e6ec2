#include "tests/oracle/backward/training_call.hpp"

#include <cmath>

#include "oracle/attention/cpu/row_rule.hpp"

namespace attnfuzz::oracle::test {

TrainingCall::TrainingCall(Call forward, Random& random, bool with_dlse) : call(std::move(forward)) {
  const Heads& heads = call.semantics.heads;
  const auto normal = [&](std::int64_t, int, int) { return random.normal(); };
  for (const Request& request : call.requests) {
    dout.emplace_back(call.semantics.out_dtype, request.q_len, heads.q, heads.v_size).fill(normal);
    dlse.push_back(with_dlse ? Tensor(Dtype::fp32, request.q_len, heads.q, 1) : Tensor());
    dlse.back().fill(normal);
  }
}

namespace {

/// The recomputed weights of one row, and what the gradients need besides.
struct ModelRow {
  KeyRange keys;
  std::vector<float> weights;
  std::vector<float> slopes;  ///< The derivatives of the cap.
  std::vector<float> dp;
};

class ModelRun {
 public:
  ModelRun(const BackwardModel& model, const TrainingCall& training)
      : model_(model), training_(training), request_(training.call.requests.front()) {}

  std::map<Output, Tensor> run() {
    const std::int64_t keys = request_.kv_len;
    std::map<Output, Tensor> results{{Output::dq, Tensor(dtype_, request_.q_len, heads_.q, heads_.qk_size)}};
    std::vector<float> dk(keys * heads_.qk_size);
    std::vector<float> dv(keys * heads_.v_size);
    std::vector<float> dsinks(heads_.q);
    for (int h = 0; h < heads_.q; ++h) {
      std::vector<float> head_dk(dk.size());
      std::vector<float> head_dv(dv.size());
      for (std::int64_t i = 0; i < request_.q_len; ++i)
        dsinks[h] += add_row(i, h, results[Output::dq], head_dk, head_dv);
      for (std::size_t n = 0; n < dk.size(); ++n) dk[n] += rounded(head_dk[n]);
      for (std::size_t n = 0; n < dv.size(); ++n) dv[n] += rounded(head_dv[n]);
    }
    const auto keep = [&](Output output, const std::vector<float>& sums, int columns) {
      (results[output] = Tensor(dtype_, keys, 1, columns)).fill([&](std::int64_t j, int, int c) {
        return sums[j * columns + c];
      });
    };
    keep(Output::dk, dk, heads_.qk_size);
    keep(Output::dv, dv, heads_.v_size);
    if (!semantics_.options.sinks.empty())
      (results[Output::dsinks] = Tensor(Dtype::fp32, 1, heads_.q, 1)).fill([&](std::int64_t, int h, int) {
        return dsinks[h];
      });
    return results;
  }

 private:
  float rounded(float x) const {
    std::array<std::byte, 4> bytes{};
    store(dtype_, x, bytes.data());
    return load(dtype_, bytes.data());
  }
  bool takes(Step step) const { return semantics_.arithmetic.steps.has(step); }

  ModelRow recompute(std::int64_t i, int h, const RowRule& rule) const {
    const float cap = semantics_.options.softcap;
    const auto scale = static_cast<float>(rule.scale);
    ModelRow row{rule.keys};
    for (std::int64_t j = rule.keys.begin; j < rule.keys.end; ++j) {
      float x = 0;
      for (int c = 0; c < heads_.qk_size; ++c) {
        const float k = request_.k.at(j, 0, c);
        x += request_.q.at(i, h, c) * (takes(Step::scaled_q) ? rounded(k * scale) : k);
      }
      if (!takes(Step::scaled_q)) x *= scale;
      const float tanh = cap > 0 ? std::tanh(x / cap) : 0;
      float score = (cap > 0 ? cap * tanh : x) * static_cast<float>(rule.temperature) -
                    static_cast<float>(rule.slope) * static_cast<float>(std::abs(rule.alibi_position - j));
      if (request_.bias.view().data != nullptr) score += request_.bias.at(i, h, static_cast<int>(j));
      row.weights.push_back(std::isinf(score) ? 0 : std::exp(score - request_.lse.at(i, h, 0)));
      row.slopes.push_back(1 - tanh * tanh);
      float dp = 0;
      for (int c = 0; c < heads_.v_size; ++c)
        dp += training_.dout.front().at(i, h, c) * request_.v.at(j, 0, c);
      row.dp.push_back(model_.rounds == BackwardModel::Rounds::dp ? rounded(dp) : dp);
    }
    return row;
  }

  float delta_of(std::int64_t i, int h, const ModelRow& row, float sink_weight) const {
    float delta = 0;
    if (model_.sums_dp) {
      // Such a kernel normalises the weights itself.
      float total = sink_weight;
      for (std::size_t n = 0; n < row.dp.size(); ++n) {
        delta += row.weights[n] * row.dp[n];
        total += row.weights[n];
      }
      delta = total > 0 ? delta / total : 0;
    } else {
      for (int c = 0; c < heads_.v_size; ++c)
        delta += training_.dout.front().at(i, h, c) * request_.out.at(i, h, c);
    }
    const Tensor& dlse = training_.dlse.front();
    return delta - (dlse.view().data != nullptr ? dlse.at(i, h, 0) : 0);
  }

  /// Returns the row's term of the sink's gradient.
  float add_row(std::int64_t i, int h, Tensor& dq, std::vector<float>& dk, std::vector<float>& dv) const {
    const RowRule rule = rule_of(semantics_, training_.call.inputs().front(), {0, i, h});
    const ModelRow row = recompute(i, h, rule);
    const float sink_weight =
        rule.sink > -kInfinity ? std::exp(static_cast<float>(rule.sink) - request_.lse.at(i, h, 0)) : 0;
    const float delta = delta_of(i, h, row, sink_weight);
    const auto gain = static_cast<float>(rule.scale * rule.temperature);
    const float last_gain = model_.scales_first ? 1 : gain;
    const auto keep = [&](float sum, std::int64_t term) {
      return takes(Step::narrow_partials) && (term + 1) % semantics_.arithmetic.keys_per_partial == 0
                 ? rounded(sum)
                 : sum;
    };
    std::vector<float> sums(heads_.qk_size);
    for (std::size_t n = 0; n < row.dp.size(); ++n) {
      const std::int64_t j = row.keys.begin + static_cast<std::int64_t>(n);
      const float weight =
          model_.rounds == BackwardModel::Rounds::weight ? rounded(row.weights[n]) : row.weights[n];
      const float dx =
          rounded(weight * (row.dp[n] - delta) * row.slopes[n] * (model_.scales_first ? gain : 1));
      for (int c = 0; c < heads_.qk_size; ++c) {
        sums[c] = keep(sums[c] + dx * request_.k.at(j, 0, c) * last_gain, j);
        dk[j * heads_.qk_size + c] += dx * request_.q.at(i, h, c) * last_gain;
      }
      for (int c = 0; c < heads_.v_size; ++c)
        dv[j * heads_.v_size + c] += rounded(row.weights[n]) * training_.dout.front().at(i, h, c);
    }
    for (int c = 0; c < heads_.qk_size; ++c) dq.set(i, h, c, sums[c]);
    return -sink_weight * delta;
  }

  const BackwardModel& model_;
  const TrainingCall& training_;
  const Request& request_;
  const Semantics& semantics_ = training_.call.semantics;
  const Heads& heads_ = semantics_.heads;
  Dtype dtype_ = semantics_.out_dtype;
};

}  // namespace

std::map<Output, Tensor> BackwardModel::run(const TrainingCall& training) const {
  return ModelRun(*this, training).run();
}

}  // namespace attnfuzz::oracle::test
