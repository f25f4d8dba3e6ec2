// What every operation (attention, its backward pass, merge, planner, the delta rule) has in common.
//
// An operation is a type with a Case, a Contract and an OperationInfo. Its code lies in a folder of its name
// in each layer, and each layer reaches that code through its own operations.cpp.
#pragma once

#include <map>

#include "problem/feature.hpp"
#include "problem/tensor/dtype.hpp"

namespace attnfuzz {

class Field;
class Members;

struct OperationInfo {
  const char* subject;   ///< What one of its subjects is, such as "a planner".
  const char* case_key;  ///< The key under which a case file holds one of its cases.
  /// The feature, or the key, by which a contract file names the operation. A file with no such feature is
  /// for attention.
  std::optional<Feature> marker;
  Features features;  ///< Every feature that its contracts can list.
  Features expected;  ///< A subject has these unless its contract lists them under "without".
  const char* fuzz_target;
  const char* item = "request";    ///< What CallSizes::items counts.
  const char* judged = "element";  ///< What a Tally counts.
  /// Whether it computes tensors, which `export` and `judge` can carry in files. If not, it runs on the host.
  bool has_tensors = true;
  /// The case key of the operation that this one extends, if any. Both use the same functions of a subject.
  const char* base_key = nullptr;
};

/// The sizes on which a known failure's condition, or a size class, can depend. `page_id` is the largest in
/// use.
enum class Quantity { q_len, kv_len, batch, q_heads, kv_heads, group, head_dim, page_size, splits, page_id };
constexpr auto names(Quantity) {
  return std::array{"q_len", "kv_len",   "batch",     "q_heads", "kv_heads",
                    "group", "head_dim", "page_size", "splits",  "page_id"};
}

/// The types and sizes of one call, for code that does not know its operation.
struct CallSizes {
  struct Lengths {
    int q = 0;
    std::optional<int> kv;

    bool operator==(const Lengths&) const = default;
  };

  std::int64_t items = 0;  ///< The count by which a report says how large a case was before it was shrunk.
  std::int64_t requests = 0;
  std::optional<Dtype> dtype;        ///< The output's type.
  std::optional<Dtype> input_dtype;  ///< Set if some inputs have another type.
  int v_size = 0;
  std::map<Quantity, int> quantities;  ///< Those that the call has, apart from the lengths.
  std::vector<Lengths> lengths;

  bool operator==(const CallSizes&) const = default;
};

/// One number for each part of a call that a just-in-time compiler is likely to specialise on.
using Configuration = std::vector<std::int64_t>;

/// The fields that probing finds when a contract leaves them out.
enum class Probed { dtypes, head_dims, page_sizes, features, backward, algorithm };
constexpr auto names(Probed) {
  return std::array{"dtypes", "head_dims", "page_sizes", "features", "backward features", "algorithm"};
}

/// The part of a contract that every operation has.
struct BasicContract {
  EnumSet<Probed> unstated;
  Features features;
  Features always;  ///< Every call must use these.
  /// A case with more work_of() than this is skipped. The limit does not change which cases are generated.
  std::int64_t max_work = INT64_MAX;
  /// For a subject that compiles at run time: how many cases in a row share a Configuration.
  int cases_per_configuration = 1;

  bool compiles() const { return cases_per_configuration > 1; }
  /// A Python subject that has imported no known compiler gets 4 cases for each configuration, just in case.
  bool compiles_slowly() const { return cases_per_configuration > 4; }
  /// Such a subject, like one under torch.compile, also compiles for seconds when only its lengths change.
  bool compiles_for_shapes() const { return cases_per_configuration >= 32; }
  bool has(Feature feature) const { return features.has(feature); }
  bool operator==(const BasicContract&) const = default;
};

/// Under a default budget, a call of one request and at most two heads may take this many times max_work.
/// Otherwise a subject that takes only as many queries as keys would never see a long sequence.
inline constexpr std::int64_t kThinAllowance = 8;

/// The line of a contract that puts a case outside it, or nothing if the case is inside.
using Violation = std::optional<std::string>;

/// Reports the features of "always" that a case does not use, or else those in `lacking`.
inline Violation feature_violation(const BasicContract& contract, Features expected, Features used,
                                   Features lacking) {
  if (!used.has_all(contract.always)) return "\"always\" has " + (contract.always - used).text();
  if (!expected.has_all(lacking)) return "\"features\" lacks " + (lacking - expected).text();
  return lacking.empty() ? Violation{} : "\"without\" has " + lacking.text();
}

}  // namespace attnfuzz
