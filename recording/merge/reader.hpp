// Reads a dumped merge into the form that the oracle takes. docs/reference/merge.md gives the rules.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "oracle/merge/merge.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

/// Whether this is a name for the log-sum-exp of a merge's first part.
bool is_first_parts_lse(std::string_view name);

/// Whether this is a name for any tensor of a merge.
bool is_merge_name(std::string_view name);

/// Whether the call is a merge: it has a first part's log-sum-exp, and no Q.
bool is_merge(const Archive& archive, const Flags& flags);

struct RecordedMerge {
  /// One choice for the conventions that neither the file nor a flag states.
  struct Hypothesis {
    oracle::Merged merged;
    Notes notes;
  };

  std::string output;                  ///< The name of the output array.
  std::vector<Hypothesis> hypotheses;  ///< The likeliest first.
  std::vector<Bytes> kept;             ///< The memory that the hypotheses point into.
};

/// Returns one merge for each output. An Error from this names the flag that would resolve it, if any.
std::vector<RecordedMerge> read_merges(const Archive& archive, const Flags& flags);

}  // namespace attnfuzz::recording
