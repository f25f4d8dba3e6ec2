// Finds the limits that a kernel has on its lengths, heads and strides.
#pragma once

#include <functional>

#include "problem/attention/contract.hpp"
#include "properties/probing.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::attention {

enum class Reply { right, declined, wrong };
constexpr auto names(Reply) { return std::array{"right", "declined", "wrong"}; }
using Ask = std::function<Reply(const Case&)>;

/// A signature such as (q, k, v, causal) does not promise these features.
inline constexpr Features kUnpromised{Feature::gqa,          Feature::strides,
                                      Feature::fused_kv,     Feature::far_offsets,
                                      Feature::broadcast_kv, Feature::rows_without_keys};

/// Probing starts from a narrow contract, and this widens it. A limit stays only if the subject declines the
/// calls beyond it. If it takes them and is wrong, that is for the run to report, and a remark says how to
/// state the limit.
class Limits {
 public:
  Limits(const Contract& stated, Ask ask, ProbingNotes& notes)
      : stated_(stated), ask_(std::move(ask)), notes_(notes) {}

  /// Widens the lengths of a contract whose plain call the subject takes, as far as it stays right.
  void widen_lengths(Contract& narrow);
  /// Adds the features of kUnpromised that the subject takes.
  void add_features(Contract& found);
  /// Lifts the limits beyond which the subject was wrong.
  void finish(Contract& found) const;

 private:
  Reply worst_reply(const Contract& trial, std::span<const std::pair<int, int>> lengths) const;
  void lower_multiple(Contract& narrow, bool of_rows, bool of_keys);
  void try_unequal_lengths(Contract& narrow);

  const Contract& stated_;
  Ask ask_;
  ProbingNotes& notes_;
  bool is_right_when_narrow_ = false;
  bool takes_causal_ = false;  ///< The subject takes a causal mask, and does not require one.
  bool lifts_rows_ = false;    ///< The multiple of the query lengths is no limit of the subject's.
  bool lifts_keys_ = false;
  Features silent_features_;
  Json silent_ = Json::object();  ///< The keys of a contract that would exclude the wrong calls.
  std::vector<std::string> wrong_calls_;
};

}  // namespace attnfuzz::attention
