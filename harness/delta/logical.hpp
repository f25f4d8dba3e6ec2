// The tensors of a call of the delta rule in logical order, and the states that pass from call to call.
#pragma once

#include <map>
#include <memory>

#include "harness/memory/dense_tensor.hpp"
#include "oracle/delta/problem.hpp"
#include "problem/delta/case.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::delta {

/// One sequence's state in all heads, with the bytes that a subject sees. Its axes are the head and then the
/// two of the model's order.
using State = std::shared_ptr<const DenseTensor>;
/// States by their slot or, without a pool, by their sequence's place in the batch.
using States = std::map<std::int64_t, State>;

DenseTensor blank_state(const Model& model);

struct LogicalCall {
  Call call;
  std::map<Tensor, DenseTensor> tensors;
  DenseTensor a_log;
  DenseTensor dt_bias;
  States before;                     ///< Any other slot of a pool holds the filler.
  States after;                      ///< Only those that the call must write.
  std::optional<Mismatch> mismatch;  ///< What the oracle found, once the call is judged.

  /// The result points into this object. Results that are still missing are left out.
  oracle::linear::Problem problem(const Rounding& rounding) const;
};

/// Plays the part of a serving engine, which keeps what a kernel has left and gives it back later.
class StateStore {
 public:
  /// Returns the call's inputs.
  LogicalCall inputs_of(const Call& call);
  void keep(const LogicalCall& done);

 private:
  State state_of(const Call& call, std::int64_t owner) const;

  Model model_;
  bool is_pooled_ = false;
  States kept_;  ///< By slot, or by the id of a sequence.
};

/// The states that a perfect kernel would leave, for a case that is only rehearsed.
States exact_states(const LogicalCall& logical);

}  // namespace attnfuzz::delta
