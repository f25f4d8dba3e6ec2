// Why outputs are wrong: docs/causes.md.
#pragma once

#include <span>
#include <string>

#include "oracle/attention/judge.hpp"
#include "problem/result/cause.hpp"

namespace attnfuzz::oracle {

/// What a kernel would have read after a mistake that the oracle cannot know of.
struct OtherInputs {
  std::string name;  ///< Such as "page_table_ignored".
  std::string text;  ///< Such as "the page table is ignored, and each request reads pages 0, 1, 2 and so on".
  std::span<const RequestInputs> requests;  ///< With the lengths of the problem's own.
};

/// One call, and what a kernel made of it.
struct Evidence {
  Problem problem;
  std::span<const RequestOutputs> outputs;
  std::span<const OtherInputs> other_inputs;
  int page_size = 0;      ///< Only to say that errors begin at the edge of a page.
  bool has_tree = false;  ///< The dense mask is a draft tree.
};

/// More calls of the same kernel, with the same options in use and the same list of other inputs.
struct FurtherCalls {
  std::span<const Evidence> alike;
  /// The call itself with other values of V, in which each column is zero at all keys but one.
  std::span<const Evidence> probes;
};

/// For a call in which judge() found a mismatch. A cause must fit the further calls too.
Explanation explain(const Evidence& call, int threads = 1, const FurtherCalls& further = {});

}  // namespace attnfuzz::oracle
