// The inputs that a kernel would read after a mistake about FP8, descales, MLA or a tree. See
// docs/reference/causes.md.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "oracle/attention/explain.hpp"

namespace attnfuzz::oracle {

/// Builds and owns those inputs. Calls with the same options get the same list.
class MisreadInputs {
 public:
  explicit MisreadInputs(const Evidence& call);

  /// Returns the call with these inputs appended to its `other_inputs`. The result points into this object.
  Evidence evidence() const;

 private:
  void add(bool applies, const char* name, const char* text,
           const std::function<void(RequestInputs&)>& change);
  /// Builds a tensor of [tokens, heads, columns] in `dtype`, which lives as long as this object.
  TensorView made(Dtype dtype, std::int64_t tokens, int heads, std::int64_t columns,
                  const std::function<float(std::int64_t, int, std::int64_t)>& element);

  void add_fp8(const RequestInputs& first);
  void add_mla();
  void add_tree(const RequestInputs& first);

  Evidence call_;
  std::vector<OtherInputs> others_;
  std::deque<std::vector<RequestInputs>> requests_;
  std::deque<std::vector<std::byte>> tensors_;
};

}  // namespace attnfuzz::oracle
