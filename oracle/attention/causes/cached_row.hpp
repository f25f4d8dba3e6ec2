// One row in one head, on which a hypothesis can be tested in microseconds. Its dot products are cached, and
// only a few output columns are computed.
#pragma once

#include <map>

#include "oracle/attention/causes/judged_call.hpp"
#include "oracle/attention/cpu/row_softmax.hpp"
#include "oracle/attention/statistical/key_errors.hpp"

namespace attnfuzz::oracle {

class CachedRow {
 public:
  /// Chooses the columns with the largest errors under `hypothesis`, and some others.
  CachedRow(const JudgedCall& call, const RowId& id, const Hypothesis& hypothesis);

  const JudgedCall& call() const { return *call_; }
  const RowId& id() const { return id_; }
  const RequestInputs& request() const { return call_->evidence().problem.requests[id_.request]; }

  struct RowFit {
    bool fits = true;
    double miss = 0;       ///< The mean square of the relative errors, each capped at 1.
    double lse_error = 0;  ///< In base e. It is not finite if there is no log-sum-exp to compare.
  };
  RowFit test(const Hypothesis& hypothesis);

  /// Stores a candidate value in the parameters of a hypothesis.
  using Placing = std::function<void(Hypothesis&, double)>;
  /// Adds to losses[n] the loss with values[n] as the parameter. The values must move the mask's edges only
  /// to the right, so that the sums can slide and each value costs a few keys instead of a whole row.
  void sweep(Hypothesis hypothesis, const Placing& place, std::span<const double> values,
             std::span<double> losses);

  /// Returns a weight for every key of the request, visible or not.
  std::vector<float> weights(const Hypothesis& hypothesis);

  static constexpr std::size_t kColumns = 16;
  using Columns = std::array<float, kColumns>;

 private:
  /// The cached data for all keys of the request, for one KV head and one choice of OtherInputs.
  struct Keys : Products {
    std::vector<Magnitudes> v;
    std::vector<Columns> values;
  };

  const Keys& keys_of(const CallUnderHypothesis& assumed, int kv_head);
  KeyArrays score(const CallUnderHypothesis& assumed, const RowRule& rule);

  const JudgedCall* call_;
  RowId id_;
  std::vector<int> columns_;
  Columns got_{};
  std::optional<double> got_lse_;
  bool may_be_unbounded_;
  std::map<std::pair<int, int>, Keys> keys_;
  RowSoftmax softmax_;
  std::vector<double> values_;
  std::vector<double> sizes_;
};

}  // namespace attnfuzz::oracle
