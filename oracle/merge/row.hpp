// One row of a merge: its exact values, and the bound that docs/reference/merge.md derives.
#pragma once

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

// At least one part must not be empty, and no log-sum-exp may be NaN. The result's is in the parts' base.
PartRow merge_in_fp64(const PartRow& a, const PartRow& b, LseBase base);
PartRow merge_exactly(const PartRow& a, const PartRow& b, LseBase base);

OwnedAnswer merge_answer(const PartRow& a, const PartRow& b, const Conventions& conventions, Dtype out_dtype,
                         Precision precision = Precision::fp64);

}  // namespace attnfuzz::oracle
