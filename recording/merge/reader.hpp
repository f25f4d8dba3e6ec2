// A dumped merge as the oracle takes it. docs/reference/merge.md says how a file is read.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "oracle/merge/merge.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

/// Whether libraries call the log-sum-exp of a merge's first part so.
bool is_first_parts_lse(std::string_view name);

/// Whether libraries call any tensor of a merge so.
bool is_merge_name(std::string_view name);

/// Whether there is a first part's log-sum-exp, and no Q.
bool is_merge(const Archive& archive, const Flags& flags);

struct RecordedMerge {
  /// One way to settle the conventions that neither the file nor a flag states.
  struct Reading {
    oracle::Merged merged;
    Notes notes;
  };

  std::string output;             ///< Its name.
  std::vector<Reading> readings;  ///< The likeliest first.
  std::vector<Bytes> kept;        ///< What the readings point into.
};

/// One for each output. Throws an Error that gives the cause, and the flag that settles it if one does.
std::vector<RecordedMerge> read_merges(const Archive& archive, const Flags& flags);

}  // namespace attnfuzz::recording
