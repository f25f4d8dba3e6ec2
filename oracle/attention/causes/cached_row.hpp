// One row in one head, on which a reading can be tried in microseconds: its dot products are kept, and only a
// few of its columns are worked out.
#pragma once

#include <map>

#include "oracle/attention/causes/judged_call.hpp"
#include "oracle/attention/cpu/row_softmax.hpp"

namespace attnfuzz::oracle {

class CachedRow {
 public:
  /// Watches the columns that are most wrong under `reading`, and some others.
  CachedRow(const JudgedCall& scene, const RowId& id, const Hypothesis& reading);

  const JudgedCall& scene() const { return *scene_; }
  const RowId& id() const { return id_; }
  const RequestInputs& request() const { return scene_->evidence().problem.requests[id_.request]; }

  struct RowFit {
    bool fits = true;
    double miss = 0;       ///< The mean square of relative errors, each cut at 1.
    double lse_error = 0;  ///< In base e. Not finite if it says nothing.
  };
  RowFit test(const Hypothesis& reading);

  /// Puts a value into a reading's numbers.
  using Placing = std::function<void(Hypothesis&, double)>;
  /// Adds to losses[n] a loss for the n-th of `values`. They must make the mask's edges rise. Each costs a
  /// few keys' work, not a row's.
  void sweep(Hypothesis reading, const Placing& place, std::span<const double> values,
             std::span<double> losses);

  /// One for each key of the request.
  std::vector<float> weights(const Hypothesis& reading);

  static constexpr std::size_t kColumns = 16;
  using Columns = std::array<float, kColumns>;

 private:
  /// All keys of the request, in one KV head of one choice of inputs.
  struct Keys {
    std::vector<double> dots;
    std::vector<double> abs_dots;
    std::vector<Magnitudes> k;
    std::vector<Magnitudes> v;
    std::vector<Columns> values;
    Magnitudes q;
  };

  const Keys& keys_of(const CallUnderHypothesis& read, int kv_head);
  KeyArrays score(const CallUnderHypothesis& read, const RowRule& rule);

  const JudgedCall* scene_;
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
