// One row of a merge: its exact values, and the bound that docs/merge.md derives.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/merge/merge.hpp"

namespace attnfuzz::oracle {

struct PartRow {
  double lse = 0;
  std::vector<double> values;

  bool is_empty() const { return std::isinf(lse); }
};

/// Reads one row of a part or of a result. `lse` is 0 if the result has no log-sum-exp.
PartRow read_row(const Attended& from, std::int64_t token, int head, int size);

/// In the base of the parts.
struct MergedRow {
  double lse = 0;
  std::vector<double> values;
};

// At least one part must not be empty, and no log-sum-exp may be NaN. The result's is in the parts' base.
MergedRow merge_in_fp64(const PartRow& a, const PartRow& b, LseBase base);
MergedRow merge_exactly(const PartRow& a, const PartRow& b, LseBase base);

struct MergeAnswer {
  std::vector<Element> out;
  Element lse;
};

MergeAnswer merge_answer(const PartRow& a, const PartRow& b, const Conventions& conventions, Dtype out_dtype,
                         Precision precision = Precision::fp64);

}  // namespace attnfuzz::oracle
