// A recorded call as the oracle takes it. docs/reference/judge.md says how a file is read.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "oracle/attention/explain.hpp"
#include "problem/attention/call.hpp"
#include "problem/feature.hpp"
#include "recording/attention/arrangement.hpp"
#include "recording/numbers.hpp"

namespace attnfuzz::recording {

struct RecordedOutput {
  std::string name;
  Semantics semantics;  ///< Outputs of one call may differ in type and conventions.
  std::vector<oracle::RequestOutputs> views;
  bool has_lse = false;
  std::string wrong_type;  ///< Says how its type differs from the stated one. It is empty if it does not.
  Notes notes;
};

class Recording {
 public:
  /// Throws an Error that gives the cause, and the flag that settles it if one does.
  static Recording read(const Archive& archive, const Flags& flags);

  Recording(Arrangement call, Settings given);
  Recording(Recording&&) = default;
  Recording& operator=(Recording&&) = default;

  const std::vector<oracle::RequestInputs>& requests() const { return requests_; }
  const std::vector<RecordedOutput>& outputs() const { return outputs_; }
  const Notes& notes() const { return call_.notes; }
  const Arrangement& arrangement() const { return call_; }
  const Settings& settings() const { return settings_; }
  const InputTypes& input_types() const { return types_; }
  /// Its output type is the stated one, or else that of Q, or bf16 for an FP8 Q. Each output has its own.
  const Semantics& semantics() const { return semantics_; }
  /// The rows that are not judged because the mask leaves them no key.
  std::int64_t masked_rows() const { return masked_rows_; }
  /// Whether some such rows are judged although nothing says what is right there. That is done if the mask
  /// empties a row in only some heads, or empties most rows.
  bool judges_masked_rows() const { return judges_masked_rows_; }

  /// All that are to be judged.
  const std::vector<oracle::RowRange>& rows() const { return rows_; }
  /// At most `count` of them, spread evenly from the first to the last.
  std::vector<oracle::RowRange> some_rows(std::int64_t count) const;
  /// Multiply-adds, at most.
  double work(const std::vector<oracle::RowRange>& rows) const;

  /// The lengths, heads and options as a case would have them, without values or placement.
  Call outline() const;
  /// Those that change the answer.
  Features math_features() const;
  /// One line, as for a case.
  std::string describe(const RecordedOutput& output) const;

  bool has_tree() const { return call_.tree.has_value(); }
  /// 0 without pages.
  int page_size() const;
  /// What a kernel would read that ignored the page table. Made when first asked for.
  const std::vector<oracle::OtherInputs>& other_inputs();

 private:
  void settle_descales();
  void add_output(const OutputGrids& grids);
  void choose_rows(bool judges_all);

  Arrangement call_;
  Settings settings_;
  Semantics semantics_;
  InputTypes types_;
  std::vector<Bytes> kept_;
  std::vector<oracle::RequestInputs> requests_;
  std::vector<RecordedOutput> outputs_;
  std::vector<oracle::RowRange> rows_;
  std::int64_t masked_rows_ = 0;
  bool judges_masked_rows_ = false;
  std::list<std::vector<oracle::RequestInputs>> other_requests_;
  std::vector<oracle::OtherInputs> other_inputs_;
};

}  // namespace attnfuzz::recording
