// A recorded call as the oracle takes it. docs/judge.md says how a file is read.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "oracle/explain.hpp"
#include "problem/case.hpp"
#include "problem/feature.hpp"
#include "recording/arrangement.hpp"
#include "recording/numbers.hpp"

namespace attnfuzz::recording {

struct RecordedOutput {
  std::string name;
  Semantics semantics;  ///< Outputs of one call may differ in type and conventions.
  std::vector<oracle::RequestOutputs> views;
  bool has_lse = false;
  Notes notes;
};

class Recording {
 public:
  /// Throws an Error that gives the cause, and the flag that settles it if one does.
  static Recording read(Archive archive, const Flags& flags);

  Recording(Arrangement call, const Settings& settings);
  Recording(Recording&&) = default;
  Recording& operator=(Recording&&) = default;

  const std::vector<oracle::RequestInputs>& requests() const { return requests_; }
  const std::vector<RecordedOutput>& outputs() const { return outputs_; }
  const Notes& notes() const { return call_.notes; }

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
  void settle_descales(const Settings& settings);
  void add_output(const OutputGrids& grids, const Settings& settings);
  void choose_rows(const Settings& settings);

  Arrangement call_;
  Semantics semantics_;
  InputTypes types_;
  std::vector<Bytes> kept_;
  std::vector<oracle::RequestInputs> requests_;
  std::vector<RecordedOutput> outputs_;
  std::vector<oracle::RowRange> rows_;
  std::list<std::vector<oracle::RequestInputs>> other_requests_;
  std::vector<oracle::OtherInputs> other_inputs_;
};

}  // namespace attnfuzz::recording
