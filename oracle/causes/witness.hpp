// One row in one head, on which a reading can be tried in microseconds: its dot products are kept, and only a
// few of its columns are worked out.
#pragma once

#include <map>

#include "oracle/causes/scene.hpp"
#include "oracle/row_softmax.hpp"

namespace attnfuzz::oracle {

class Witness {
 public:
  /// Watches the columns that are most wrong under `reading`, and some others.
  Witness(const Scene& scene, const RowId& id, const Reading& reading);

  const Scene& scene() const { return *scene_; }
  const RowId& id() const { return id_; }
  const RequestInputs& request() const { return scene_->evidence().problem.requests[id_.request]; }

  struct Testimony {
    bool fits = true;
    double miss = 0;       ///< The mean square of relative errors, each cut at 1.
    double lse_error = 0;  ///< In base e. Not finite if it says nothing.
  };
  Testimony test(const Reading& reading);

  /// Puts a value into a reading's numbers.
  using Placing = std::function<void(Reading&, double)>;
  /// Adds to losses[n] a loss for the n-th of `values`. They must make the mask's edges rise. Each costs a
  /// few keys' work, not a row's.
  void sweep(Reading reading, const Placing& place, std::span<const double> values, std::span<double> losses);

  /// One for each key of the request.
  std::vector<float> weights(const Reading& reading);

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

  const Keys& keys_of(const Rereading& read, int kv_head);
  KeyArrays score(const Rereading& read, const RowRule& rule);

  const Scene* scene_;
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
