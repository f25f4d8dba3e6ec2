// Numbers a problem's wanted rows in the order in which mismatches are reported: by request, row and head.
#pragma once

#include <algorithm>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle {

class RowIndex {
 public:
  explicit RowIndex(const Problem& problem) : ranges_(problem.rows), heads_(problem.semantics.heads.q) {
    for (const RowRange& range : ranges_) before_.push_back(before_.back() + range.end - range.begin);
  }

  std::int64_t size() const { return before_.back() * heads_; }

  RowId at(std::int64_t index) const {
    const std::int64_t row = index / heads_;
    const auto before = std::upper_bound(before_.begin(), before_.end(), row) - 1;
    const RowRange& range = ranges_[before - before_.begin()];
    return {range.request, range.begin + row - *before, static_cast<int>(index % heads_)};
  }

  std::int64_t of(const RowId& id) const {
    const auto range = std::partition_point(ranges_.begin(), ranges_.end(), [&](const RowRange& one) {
      return std::pair(one.request, one.end) <= std::pair(id.request, id.row);
    });
    return (before_[range - ranges_.begin()] + id.row - range->begin) * heads_ + id.head;
  }

 private:
  std::span<const RowRange> ranges_;
  int heads_;
  std::vector<std::int64_t> before_{0};  ///< The wanted rows before each range, and in all ranges.
};

}  // namespace attnfuzz::oracle
