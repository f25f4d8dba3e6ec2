// The stages of the fp64 oracle for one block of rows. The host and the GPU run this same code.
//
// A Team is the threads that share one row. Thread `lane` of `lanes` takes every lanes-th key or column, and
// sum() and max() combine a number over the team. The host's team has one thread.
#pragma once

#include "oracle/attention/bound/score_bound.hpp"
#include "oracle/backward/bound.hpp"

namespace attnfuzz::oracle::backward {

/// One line of a pair of matrices, indexed by the key or the column.
struct Line {
  ATTNFUZZ_ANYWHERE Line(const MatrixPair& pair, std::int64_t line, std::int64_t first = 0)
      : values(pair.values), sizes(pair.sizes), start(line * pair.stride - first) {}

  ATTNFUZZ_ANYWHERE double& value(std::int64_t n) const { return values[start + n]; }
  ATTNFUZZ_ANYWHERE double& size(std::int64_t n) const { return sizes[start + n]; }
  ATTNFUZZ_ANYWHERE void set(std::int64_t n, double new_value, double new_size) const {
    value(n) = new_value;
    size(n) = new_size;
  }

  double* values;
  double* sizes;
  std::int64_t start;
};

constexpr bool holds(const KeyRange& keys, std::int64_t key) { return key >= keys.begin && key < keys.end; }

/// Copies a row of Q and of dO to the left-hand sides of the first two products.
struct Widen {
  template <class Team>
  ATTNFUZZ_ANYWHERE static void run(const Team& team, const Head& head, const Block& block, std::int64_t r) {
    const auto copy = [&](const float* source, const MatrixPair& target) {
      const float* vector = source + (block.first_row + r) * target.stride;
      for (std::int64_t c = team.lane; c < target.stride; c += team.lanes)
        Line(target, r).set(c, vector[c], std::abs(vector[c]));
    };
    copy(head.q, head.wide_q);
    copy(head.dout, head.wide_dout);
  }
};

/// The forward pass: turns a row's dot products into scores and weights, each with its error.
struct Weigh {
  template <class Team>
  ATTNFUZZ_ANYWHERE static void run(const Team& team, const Head& head, const Block& block, std::int64_t r) {
    const RowPlan row = head.plans[block.first_row + r];
    const Line scores(head.scores, r, block.first_key);
    const Line weights(head.weights, r, block.first_key);
    const std::int64_t first = block.first_key + team.lane;
    const std::int64_t end = block.first_key + block.keys;

    const ScoreBound bound(head.setting, {row.q, head.scale, row.temperature, row.slope});
    double max = row.sink;
    for (std::int64_t j = first; j < end; j += team.lanes) {
      if (holds(row.keys, j) || holds(row.recomputed, j)) score(head, block, r, row, bound, j);
      if (holds(row.keys, j)) max = std::max(max, scores.value(j));
    }
    max = team.max(max);
    double sum = 0;
    for (std::int64_t j = first; j < end; j += team.lanes) {
      const bool counts = holds(row.keys, j) && scores.value(j) > -kInfinity;
      weights.set(j, counts ? std::exp(scores.value(j) - max) : 0, 0);
      sum += weights.value(j);
    }
    RowResult& result = head.results[block.first_row + r];
    if (max == -kInfinity) {
      if (team.lane == 0) result = {{0, max, 0}};
      return;
    }
    const double sink_term = std::exp(row.sink - max);
    sum = team.sum(sum) + sink_term;

    const Softmax softmax{row.keys.size(), max, std::log(sum)};
    RowBound forward(head.setting, row.slope, 1, softmax);
    if (team.lane == 0) forward.add_sink(sink_term / sum, row.sink);
    for (std::int64_t j = first; j < end; j += team.lanes) {
      if (!holds(row.keys, j) || scores.value(j) == -kInfinity) continue;
      const double weight = weights.value(j) / sum;
      weights.set(j, weight,
                  forward.add_key(weight, max - scores.value(j), scores.size(j), head.v_magnitudes[j]));
    }
    const KeySums own = forward.sums();
    const KeySums all{team.sum(own.gained), team.sum(own.kept), team.sum(own.v)};
    if (team.lane == 0) result = {softmax, all};
  }

  ATTNFUZZ_ANYWHERE static void score(const Head& head, const Block& block, std::int64_t r,
                                      const RowPlan& row, const ScoreBound& bound, std::int64_t j) {
    const Setting& setting = head.setting;
    const Line scores(head.scores, r, block.first_key);
    const double dot = scores.value(j);
    const double tanh = setting.cap > 0 ? std::tanh(head.scale * dot / setting.cap) : 0;
    const double capped = setting.cap > 0 ? setting.cap * tanh : head.scale * dot;
    double error = bound.error(dot, scores.size(j), capped, head.k_magnitudes[j]);
    // The backward pass may scale and round K instead of Q, and then K's elements can underflow.
    if (setting.arithmetic.steps.has(Step::scaled_q))
      error +=
          row.q.nonzero * row.q.largest * underflow_error(setting.k, setting.arithmetic) * row.temperature;
    if (setting.cap > 0) {
      const double narrow = setting.arithmetic.steps.has(Step::narrow_scores) ? weight_roundoff(setting) : 0;
      const double moved = error / (setting.cap * row.temperature);
      Line(head.slopes, r, block.first_key)
          .set(j, head.ignores_cap ? 1 : 1 - tanh * tanh,
               moved * (2 * std::abs(tanh) + moved) + 4 * kEpsilon + 2 * narrow);
    }
    const double unbiased =
        capped * row.temperature - row.slope * std::abs(static_cast<double>(row.position - j));
    const double bias = head.bias != nullptr ? head.bias[(block.first_row + r) * head.keys + j] : 0;
    scores.set(j, unbiased + bias, bias == -kInfinity ? 0 : error + bound.bias_error(unbiased, bias));
  }
};

/// The backward pass: turns a row's weights and dP into its terms of each gradient.
struct Differentiate {
  template <class Team>
  ATTNFUZZ_ANYWHERE static void run(const Team& team, const Head& head, const Block& block, std::int64_t r) {
    const std::int64_t index = block.first_row + r;
    const RowPlan row = head.plans[index];
    RowResult result = head.results[index];
    const Line scores(head.scores, r, block.first_key);
    const Line slopes(head.slopes, r, block.first_key);
    const Line dp(head.dp, r, block.first_key);
    const Line weights(head.weights, r, block.first_key);
    const bool has_weights = result.softmax.max > -kInfinity;

    RowBound forward(head.setting, row.slope, 1, has_weights ? result.softmax : Softmax{});
    forward.add(has_weights ? result.sums : KeySums{.kept = 1});
    const DeltaSums sums = delta_sums(team, head, block, r, forward);
    const GradientBound bound(head, row, result.softmax, forward, sums);
    const double common = bound.common_factor();
    const auto length = static_cast<double>(row.recomputed.size());
    const double dq_growth = growth_in_sum(head.setting, length, length, 1);
    const double key_growth = growth_in_sum(head.setting, static_cast<double>(head.rows),
                                            static_cast<double>(head.summed_rows), head.group);
    double largest_dq = 0;
    double misfits = sums.of_out < kInfinity && common < kInfinity ? 0 : 1;
    for (std::int64_t j = block.first_key + team.lane; j < block.first_key + block.keys; j += team.lanes) {
      KeyTerms terms;
      if (has_weights && holds(row.recomputed, j) && scores.value(j) > -kInfinity) {
        const double weight = holds(row.keys, j)
                                  ? weights.value(j)
                                  : std::exp(scores.value(j) - result.softmax.max - result.softmax.log_sum);
        const bool is_capped = head.setting.cap > 0;
        terms =
            bound.key(weight, scores.value(j), scores.size(j), dp.value(j), dp.size(j),
                      is_capped ? slopes.value(j) : 1, is_capped ? slopes.size(j) : 0, head.v_magnitudes[j]);
      }
      const auto size_of = [&](double error) {
        return head.sums == Sums::statistical ? error * error : error;
      };
      // In dQ the common factor scales the whole sum, so it is applied to the signed result instead.
      weights.set(j, head.sums == Sums::statistical ? terms.dx_per_delta : terms.dx.value,
                  size_of(common * terms.dx.error(1, dq_growth)));
      Line(head.for_dk, j - block.first_key)
          .set(r, terms.dx.value, size_of(terms.dx.error(common, key_growth)));
      Line(head.for_dv, j - block.first_key)
          .set(r, terms.weight.value, size_of(terms.weight.error(common, key_growth)));
      if (head.dbias.values != nullptr && j < head.keys)
        Line(head.dbias, index).set(j, terms.ds.value, terms.ds.error(common, 1));
      result.sum_of_dx += terms.dx.most * common;
      result.largest_dx = std::max(result.largest_dx, terms.dx.most * common);
      result.largest_weight = std::max(result.largest_weight, terms.weight.most * common);
      result.largest_reach = std::max(result.largest_reach, terms.reach);
      if (terms.reach > 0) largest_dq += terms.reach * head.k_magnitudes[j].largest;
      misfits += terms.fits ? 0 : 1;
    }
    misfits = team.sum(misfits);
    result.is_bounded = team.sum(largest_dq) < kLargestSum && misfits == 0;
    result.largest_reach = team.max(result.largest_reach);
    result.sum_of_dx = team.sum(result.sum_of_dx);
    result.largest_dx = team.max(result.largest_dx);
    result.largest_weight = team.max(result.largest_weight);
    result.lse_error = bound.lse_error();
    result.delta_error = bound.delta_error() * common;
    if (row.sink > -kInfinity) {
      const Term sink = bound.sink(row.sink, forward.sink_error(row.sink));
      result.dsink = sink.value;
      result.dsink_error = sink.error(common, 1);
    }
    if (team.lane == 0) head.results[index] = result;
  }

  template <class Team>
  ATTNFUZZ_ANYWHERE static DeltaSums delta_sums(const Team& team, const Head& head, const Block& block,
                                                std::int64_t r, const RowBound& forward) {
    const Line dp(head.dp, r);
    const Line weights(head.weights, r);
    DeltaSums own;
    for (std::int64_t n = team.lane; n < block.keys; n += team.lanes) {
      own.delta += weights.value(n) * dp.value(n);
      own.shared += weights.size(n) * std::abs(dp.value(n));
      own.squares += weights.size(n) * dp.value(n) * weights.size(n) * dp.value(n);
      own.of_dp += weights.value(n) * std::abs(dp.value(n));
      own.of_products += (weights.value(n) + weights.size(n)) * dp.size(n);
    }
    const Line out(head.out, block.first_row + r);
    const Line dout(head.wide_dout, r);
    for (std::int64_t c = team.lane; c < head.v_size; c += team.lanes) {
      const double error = forward.output(out.value(c), out.size(c)).bound;
      if (out.size(c) == 0 && error < kInfinity) continue;
      own.of_out += error < kInfinity ? dout.size(c) * (std::abs(out.value(c)) + error) : kInfinity;
      own.of_dout += dout.size(c);
    }
    return {team.sum(own.delta),       team.sum(own.shared), team.sum(own.squares), team.sum(own.of_dp),
            team.sum(own.of_products), team.sum(own.of_out), team.sum(own.of_dout)};
  }
};

/// Runs every stage on one block. `on` has rows<Stage>(head, block), which runs a stage on each row, and
/// multiply(product).
template <class Processor>
void run_block(Processor& on, const Head& head, const Block& block) {
  const auto from = [](const MatrixPair& pair, std::int64_t line) {
    return MatrixPair{pair.values + line * pair.stride, pair.sizes + line * pair.stride, pair.stride};
  };
  const auto with_keys = [&](const MatrixPair& left, const float* right, int size, const MatrixPair& result) {
    const Panels panels{right + block.first_key * size, kPanel * size, kPanel,
                        head.has_tame_inputs && !has_coarse_products(head.setting)};
    if (block.keys > 0) on.multiply({left, panels, result, block.rows, size, block.keys});
  };
  const auto add = [&](const MatrixPair& left, std::int64_t lines, const float* right, std::int64_t first,
                       std::int64_t depth, const MatrixPair& result) {
    const Panels panels{right + first * result.stride, kPanel, result.stride, head.has_tame_inputs};
    if (block.keys > 0) on.multiply({left, panels, result, lines, depth, result.stride, true});
  };
  on.template rows<Widen>(head, block);
  with_keys(head.wide_q, head.k_transposed, head.setting.qk_size, head.scores);
  with_keys(head.wide_dout, head.v_transposed, head.v_size, head.dp);
  on.template rows<Weigh>(head, block);
  add(head.weights, block.rows, head.v, block.first_key, block.keys, from(head.out, block.first_row));
  on.template rows<Differentiate>(head, block);
  add(head.weights, block.rows, head.k, block.first_key, block.keys, from(head.dq, block.first_row));
  add(head.for_dk, block.keys, head.q, block.first_row, block.rows, from(head.dk, block.first_key));
  add(head.for_dv, block.keys, head.dout, block.first_row, block.rows, from(head.dv, block.first_key));
}

}  // namespace attnfuzz::oracle::backward
