// Sorts a file's items into calls. A nested file can hold several calls, each with several outputs.
#pragma once

#include <string>
#include <vector>

#include "recording/flags.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::recording {

struct RecordedCall {
  std::string place;  ///< Its path in the file, such as "layers/3". It is empty for a file's only call.
  /// Items with known names are stored without their paths. Items that --ignore names have been removed.
  Archive archive;
  /// If the call has several outputs and the user chose none, `flags.outputs` lists them all.
  Flags flags;
};

/// Returns at least one call. Throws an Error if an output could belong to several calls, or if two arrays
/// could fill the same role.
std::vector<RecordedCall> calls_in(Archive archive, const Flags& flags);

}  // namespace attnfuzz::recording
