// Finds the mistake that explains a wrong output. See docs/reference/causes.md.
#pragma once

#include <span>
#include <string>

#include "oracle/attention/judge.hpp"
#include "problem/result/cause.hpp"

namespace attnfuzz::oracle {

/// The inputs that a kernel would have read after a mistake that the oracle cannot model, as in paging.
struct OtherInputs {
  std::string name;  ///< Such as "page_table_ignored".
  std::string text;  ///< Such as "the page table is ignored, and each request reads pages 0, 1, 2 and so on".
  std::span<const RequestInputs> requests;  ///< They have the same lengths as the problem's requests.
};

/// One call, and the outputs that a kernel returned for it.
struct Evidence {
  Problem problem;
  std::span<const RequestOutputs> outputs;
  std::span<const OtherInputs> other_inputs;
  int page_size = 0;      ///< This is used only to report that errors begin at a page boundary.
  bool has_tree = false;  ///< The dense mask is a draft tree.
};

/// More calls of the same kernel, with the same options in use and the same list of other inputs.
struct FurtherCalls {
  std::span<const Evidence> alike;
  /// The call itself with other values of V, in which each column is zero at all keys but one.
  std::span<const Evidence> probes;
  /// The call itself with smaller values or fewer keys. A cause need not match them.
  std::span<const Evidence> contrasts;
};

/// Explains a call in which judge() found a mismatch. A cause must also match the further calls.
Explanation explain(const Evidence& failing, int threads = 1, const FurtherCalls& further = {});

}  // namespace attnfuzz::oracle
